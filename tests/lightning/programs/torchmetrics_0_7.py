"""Written for torchmetrics 0.7. Writes what each metric gives on each kind of input, for a batch and in total."""

import json
import sys
import warnings

import torch
import torchmetrics
from torchmetrics import functional

warnings.simplefilter("ignore")
torch.manual_seed(0)
scores, labels = torch.randn(40, 5), torch.randint(4, (40,))
flags = torch.randint(2, (40, 5))
INPUTS = {
    "chances": (scores.softmax(1), labels),
    "logits": (scores, labels),
    "labels": (scores[:, :4].argmax(1), labels),
    "binary": (scores[:, 0].sigmoid(), flags[:, 0]),
    "binary logits": (scores[:, 0], flags[:, 0]),
    "binary labels": (flags[:, 1], flags[:, 0]),
    "multilabel": (scores.sigmoid(), flags),
    "pixels": (torch.randn(40, 5, 3).softmax(1), torch.randint(4, (40, 3))),
    "numbers": (scores[:, 0], scores[:, 1]),
}
CLASSES = ["chances", "logits", "labels"]
BINARY = ["binary", "binary logits", "binary labels"]
CASES = [
    (name, function, options, inputs)
    for name, function in [
        ("Accuracy", "accuracy"),
        ("Precision", "precision"),
        ("Recall", "recall"),
        ("F1", "f1"),
        ("Specificity", "specificity"),
    ]
    for options, inputs in [
        ({}, [*CLASSES, *BINARY, "multilabel"]),
        ({"top_k": 2}, ["chances"]),
        ({"threshold": 0.3}, ["binary", "multilabel"]),
        ({"num_classes": 5, "ignore_index": 1}, CLASSES),
        ({"mdmc_average": "global"}, ["pixels"]),
        ({"mdmc_average": "samplewise", "average": "macro", "num_classes": 5}, ["pixels"]),
        *(({"num_classes": 5, "average": how}, [*CLASSES, "multilabel"]) for how in ("macro", "weighted", "none")),
        ({"num_classes": 2, "average": "macro"}, ["binary labels"]),
    ]
] + [
    ("Accuracy", "accuracy", {"subset_accuracy": True}, ["multilabel", "pixels", "chances"]),
    ("FBeta", "fbeta", {"num_classes": 5, "beta": 2.0, "average": "macro"}, CLASSES),
    ("StatScores", "stat_scores", {"reduce": "macro", "num_classes": 5}, CLASSES),
    ("HammingDistance", "hamming_distance", {}, ["multilabel", "labels", "binary"]),
    ("ConfusionMatrix", "confusion_matrix", {"num_classes": 5}, [*CLASSES, "pixels"]),
    ("ConfusionMatrix", "confusion_matrix", {"num_classes": 2, "normalize": "true"}, BINARY),
    ("IoU", "iou", {"num_classes": 5}, [*CLASSES, "pixels"]),
    ("IoU", "iou", {"num_classes": 5, "ignore_index": 0, "reduction": "none"}, CLASSES),
    ("CohenKappa", "cohen_kappa", {"num_classes": 5}, CLASSES),
    ("MatthewsCorrcoef", "matthews_corrcoef", {"num_classes": 5}, CLASSES),
    ("AUROC", "auroc", {}, ["binary", "binary logits"]),
    ("AUROC", "auroc", {"num_classes": 5}, ["multilabel"]),
    ("AveragePrecision", "average_precision", {"pos_label": 1}, ["binary", "binary logits"]),
    ("Hinge", "hinge", {}, ["logits", "binary logits"]),
    ("PSNR", "psnr", {}, ["numbers"]),
    ("PearsonCorrcoef", "pearson_corrcoef", {}, ["numbers"]),
]


def values(name, function, options, preds, target):
    metric = getattr(torchmetrics, name)(**options)
    batches = [metric(preds[part], target[part]) for part in (slice(24), slice(24, None))]
    return [
        value.tolist()
        for value in (*batches, metric.compute(), getattr(functional, function)(preds, target, **options))
    ]


results = {}
for name, function, options, inputs in CASES:
    for kind in inputs:
        results[f"{name} {options} {kind}"] = values(name, function, options, *INPUTS[kind])
with open(sys.argv[1], "w") as file:
    json.dump(results, file)
