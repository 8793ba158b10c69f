# Our recipes against the peer and against the paper's at full size, for a GPU. Each pair has the same
# backbone, tiles, epochs and batch.
short: &short {SOLVER.EPOCHS: 4, SOLVER.IMS_PER_BATCH: 8, SOLVER.IMS_PER_PASS: 0}

rows:
  - &plus {name: igoformer-plus, model: igoformer-plus, data: hit_uav, set: *short}
  - &peer {name: Rotated Faster R-CNN, model: baselines/rotated_faster_rcnn.yaml, data: hit_uav, set: *short}
  - {<<: *plus, data: nwpu_vhr10}
  - {<<: *peer, data: nwpu_vhr10}
  - name: igoformer, 12 epochs
    model: igoformer
    data: hit_uav
    set: {SOLVER.EPOCHS: 12, TEST.PROTOCOL: dota-v1.0, MODEL.COMPILE: never}
  - &qo_plus {name: qodetr-plus, model: qodetr-plus, data: hit_uav, set: *short}
  - &qo {name: qodetr, model: qodetr, data: hit_uav, set: *short}
  - {<<: *qo_plus, data: nwpu_vhr10}
  - {<<: *qo, data: nwpu_vhr10}
  - &brief {<<: *plus, name: "igoformer-plus, 1.5 epochs", set: {<<: *short, SOLVER.EPOCHS: 1.5}}
  - {<<: *brief, data: nwpu_vhr10}
