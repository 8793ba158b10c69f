# Our recipes against the peer and against the paper's, on val. Each pair has the same backbone,
# tiles, epochs and batch.
hit_uav: &hit_uav {TILES.SIZE: 640, SOLVER.EPOCHS: 3}
# At half resolution, which makes the median object 25 px.
nwpu: &nwpu {TILES.SIZE: 1024, INPUT.SCALE_RANGE: [0.5, 0.5], TEST.SCALES: [0.5], SOLVER.EPOCHS: 4}

rows:
  - &peer {name: Rotated Faster R-CNN, model: baselines/rotated_faster_rcnn_small.yaml, data: hit_uav, set: *hit_uav}
  - &igoformer {name: igoformer-small, model: igoformer-small, data: hit_uav, set: *hit_uav}
  - {<<: *igoformer, name: "igoformer-small, 1 epoch", set: &brief {<<: *hit_uav, SOLVER.EPOCHS: 1}}
  - {<<: *peer, data: nwpu_vhr10, set: *nwpu}
  - {<<: *igoformer, data: nwpu_vhr10, set: *nwpu}
  # As many steps as fit in half of the peer's time, going by the two models' times for a step.
  - {<<: *igoformer, name: "igoformer-small, 1.35 epochs", data: nwpu_vhr10, set: {<<: *nwpu, SOLVER.EPOCHS: 1.35}}
  - &paper {name: "QO-DETR, the paper's recipe", model: qodetr/small_paper.yaml, data: nwpu_vhr10, set: *nwpu}
  - &qodetr {name: qodetr-small, model: qodetr-small, data: nwpu_vhr10, set: *nwpu}
  - {<<: *paper, data: hit_uav, set: *brief}
  - {<<: *qodetr, data: hit_uav, set: *brief}
