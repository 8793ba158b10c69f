import json

from tests.miniatures import write, write_split


def test_counts_are_over_all_splits(tmp_path, aerodet_command):
    write_split(tmp_path / "train", {"a": ["ship", "storage tank"], "b": []})
    write_split(tmp_path / "val", {"c": ["ship"]})
    file = tmp_path / "found.json"
    output = aerodet_command("check", tmp_path, "--json", file, "--model", "igoformer-tiny")
    found = json.loads(file.read_text())
    assert (found["images"], found["objects"]) == (3, 3)
    assert found["classes"] == {"ship": 2, "storage tank": 1}
    assert "for 24 queries" in output and "Errors: 0. Warnings: 0." in output


def test_errors_fail_the_command_after_all_are_listed(tmp_path, aerodet_command):
    write_split(tmp_path, {"a": []})
    write(tmp_path / "labelTxt" / "a.txt", "1 2\n3 4\n")
    output = aerodet_command("check", tmp_path, "--json", tmp_path / "found.json", status=1)
    assert "a.txt:1:" in output and "a.txt:2:" in output and (tmp_path / "found.json").is_file()


def test_a_file_that_cannot_be_read_at_all(tmp_path, aerodet_command):
    file = write(tmp_path / "x.json", '{"images": [{"file_name":')
    assert "x.json:1: not JSON" in aerodet_command("check", file, status=1)
    assert "no labels found" in aerodet_command("check", file, "--format", "dota", status=1)


def test_real_data_in_both_formats(real_data, tmp_path, aerodet_command):
    for options in (), ("--format", "coco"), ("--model", "qodetr"):
        aerodet_command("check", real_data / "nwpu_vhr10", "--json", tmp_path / "x.json", *options)
        found = json.loads((tmp_path / "x.json").read_text())
        assert ("storage_tank" if options else "storage-tank") in found["classes"]
        assert (found["images"], found["objects"]) == (488 + 162, 2933 + 988)
