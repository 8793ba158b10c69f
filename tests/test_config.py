import pytest
from detectron2.config import CfgNode

from aerodet import api
from aerodet.config import CONFIGS, merge_file
from aerodet.errors import AerodetError

MERGES = "x0: &x0 {a: 1}\n" + "".join(
    f"x{n + 1}: &x{n + 1} {{<<: [*x{n}, *x{n}]}}\n" for n in range(40)
)


def from_text(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-8")
    return api.get_config(tmp_path / "mine.yaml")


def test_values_may_be_typed_as_people_type_them(tmp_path):
    cfg = from_text(
        tmp_path, "\ufeff_BASE_: igoformer/small.yaml\r\nSOLVER: {BASE_LR: 1e-3, EPOCHS: 2}"
    )
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.EPOCHS, cfg.MODEL.NUM_QUERIES) == (0.001, 2.0, 100)
    typed = ["OUTPUT_DIR", "2024", "MODEL.FAST_PATH", "false", "INPUT.BANDS", "3,2,1"]
    cfg = api.get_config("igoformer", [*typed, "INPUT.FLIPS", "[horizontal]", "DATASETS.TEST", "a"])
    assert (cfg.OUTPUT_DIR, cfg.MODEL.FAST_PATH, cfg.INPUT.BANDS) == ("2024", False, (3, 2, 1))
    assert api.get_config("qodetr", ["INPUT.VALUE_RANGE", "0,1e4"]).INPUT.VALUE_RANGE == (0, 10000)
    assert (cfg.INPUT.FLIPS, cfg.DATASETS.TEST) == (("horizontal",), ("a",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no config keys"),
        ("_BASE_: mine.yaml", "its own _BASE_"),
        ("_BASE_: other.yaml", "other.yaml: No such file"),
        ('SEED: !!python/object/apply:eval ["6*7"]', "mine.yaml:1: not plain YAML"),
        ("SOLVER: {BASE_RL: 1}", "Did you mean SOLVER.BASE_LR"),
        ("SOLVER: {MAX_ITER: many}", "MAX_ITER takes a value like 0"),
        ("SOLVER: {DECAY_AT: [late]}", "DECAY_AT takes a value like"),
        ("SOLVER: {BASE_LR: .nan}", "BASE_LR takes a value like"),
        (f"SOLVER: {{BASE_LR: {'9' * 390}}}", "BASE_LR takes a value like"),
        (f"SEED: '{'-' * 9000}1'", "SEED takes a value like"),
        ("SEED: 1" + ":1" * 9000, "limit of 400 digits"),
        ("SEED: 2024-13-01", "not valid YAML"),
        ("SEED: !!bool x", "not valid YAML"),
        ("MODEL: &a {MODEL: *a}", "limit of 100 levels"),
        (MERGES, "aliases written out"),
        ("#" * 1_000_001, "limit of 1,000,000"),
        ("_BASE_: [" + "demo.yaml, " * 100 + "]", "mine.yaml: .* limit of 100 files"),
        ('_BASE_: "a\\0"', "mine.yaml: .* is not a path"),
        ("_BASE_: .", "is not a file"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_gets_one_line(tmp_path, text, message):
    with pytest.raises(AerodetError, match=message):
        from_text(tmp_path, text)


def test_nested_lists_are_overrides_too():
    key = "MODEL.ANCHOR_GENERATOR.SIZES"
    for typed in "[[8], [16, 22.6]]", "((8,), (16, 22.6))", "[8],[16,22.6]", [[8], (16, 22.6)]:
        assert api.get_config("igoformer", [key, typed]).MODEL.ANCHOR_GENERATOR.SIZES == [
            [8],
            [16, 22.6],
        ]
    assert api.get_config("igoformer", [key, "[[8]]"]).MODEL.ANCHOR_GENERATOR.SIZES == [[8]]
    with pytest.raises(AerodetError, match="SIZES takes a value like"):
        api.get_config("igoformer", [key, "[[small]]"])


def test_yacs_own_kinds_of_keys_work_in_a_file(tmp_path):
    cfg = api.default_config()
    cfg.register_deprecated_key("MODEL.OLD")
    cfg.MINE = CfgNode(new_allowed=True)
    (tmp_path / "a.yaml").write_text("MODEL: {OLD: 1}\nMINE: {A: 2}\nDATASETS: {TEST: '(\"a\",)'}")
    merge_file(cfg, tmp_path / "a.yaml")
    assert ("OLD" in cfg.MODEL, cfg.MINE.A, cfg.DATASETS.TEST) == (False, 2, ("a",))


PAPERS = [path for path in sorted(CONFIGS.rglob("*.yaml")) if api.get_config(path).DATASETS.TRAIN]


def test_both_papers_have_configs():
    assert {path.relative_to(CONFIGS).parts[0] for path in PAPERS} == {"igoformer", "qodetr"}


@pytest.mark.parametrize("path", PAPERS, ids=lambda path: path.stem)
def test_the_papers_configs_leave_our_options_off(path):
    cfg = api.get_config(path)
    igoformer, qodetr, solver = cfg.MODEL.IGOFORMER, cfg.MODEL.QODETR, cfg.SOLVER
    ours = "DENSE_PROPOSALS", "IOU_AWARE", "BOX_POSITION", "RELATIVE_BOX_LOSS", "NOISY_QUERIES"
    assert not any(igoformer[key] or qodetr.get(key) for key in ours)
    assert not (cfg.TILES.SUBDIVIDE or cfg.INPUT.MOSAIC or solver.ALGORITHM == "muon")
    schedule = solver.EPOCHS, solver.IMS_PER_BATCH, solver.BASE_LR
    if cfg.MODEL.META_ARCHITECTURE == "IGOFormer":
        assert schedule == (36, 8, 1e-4)
    else:
        assert schedule == (12 if "12ep" in path.stem or "table5" in path.stem else 36, 16, 1e-4)
