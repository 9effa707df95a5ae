"""The experiments behind docs/results.md: public datasets, and what is run on each."""

from dataclasses import dataclass, field
from typing import Any

TEN_FOLDS = {"folds.count": 10}
GRADES = ["2", "3", "4a", "4b", "4c", "5"]

# Title, path relative to the data directory, and data settings.
DATASETS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "wisconsin": (
        "Wisconsin",
        "tables/breast-cancer-wisconsin.data",
        {"data.label": 10, **TEN_FOLDS},
    ),
    "pima": ("Pima", "tables/diabetes.csv", TEN_FOLDS),
    "transfusion": ("Transfusion", "tables/transfusion.data", {"data.label": 4, **TEN_FOLDS}),
    "lung": (
        "Lung survey",
        "tables/survey lung cancer.csv",
        {"data.label": "LUNG_CANCER", **TEN_FOLDS},
    ),
    "texture": ("Brain Tumor.csv", "tables/Brain Tumor.csv", TEN_FOLDS),
    "busi": ("BUSI", "busi", {}),
    "idc": ("IDC patches", "idc_patches", {"data.pattern": "{group}/{label}/*.png"}),
    "brain": ("Cheng brain MR", "brain_cheng/labels.csv", {}),
    "breastmnist": ("BreastMNIST", "breastmnist.npz", {"data.positive": 0}),
    "slices": (
        "TCGA gliomas, with age and sex",
        "glioma_slices/labels.csv",
        {"data.label": "subtype", "data.clinical": ["age", "sex"], "data.crop_to_mask": True},
    ),
    "usg": (
        "BrEaST, with age",
        "breast_usg/labels.csv",
        {"data.classes": ["benign", "malignant"], "data.clinical": ["Age"]},
    ),
    "adrenal": ("AdrenalMNIST3D", "adrenalmnist3d_64.npz", {"data.independent": True}),
    "chest": ("NIH chest, 14 findings", "nih_cxr/labels.csv", {"data.label": "labels"}),
    "nodules": ("LIDC-IDRI nodules", "lidc_nodules/labels.csv", {"data.label": "label"}),
    "hc18": (
        "HC18 head circumference",
        "hc18/labels.csv",
        {"data.label": "hc_mm", "data.task": "regression", "data.group": "exam_id"},
    ),
    "birads": ("BrEaST", "breast_usg/labels.csv", {"data.label": "BIRADS", "data.classes": GRADES}),
}
TABLES = ("wisconsin", "pima", "transfusion", "lung", "texture")
SURVIVAL_TABLES = {
    "metabric": "METABRIC",
    "rotterdam_gbsg": "Rotterdam and GBSG",
    "support": "SUPPORT",
    "whas500": "WHAS500",
    "gbsg2": "GBSG2",
    "flchain": "flchain",
    "lung": "NCCTG lung",
}
DATASETS |= {
    f"survival_{name}": (
        title,
        f"survival_tables/{name}.csv",
        {"data.time": "time", "data.event": "event"},
    )
    for name, title in SURVIVAL_TABLES.items()
}


@dataclass
class Experiment:
    section: str
    dataset: str
    command: str  # train or tune, and the recipe
    settings: dict[str, Any] = field(default_factory=dict)
    seed_count: int = 1

    @property
    def command_line(self) -> str:
        return " ".join(
            [self.command, *(f"--{key} {value}" for key, value in self.settings.items())]
        )

    @property
    def name(self) -> str:
        values = ("-".join(v) if isinstance(v, list) else str(v) for v in self.settings.values())
        return "_".join([self.dataset, *self.command.split(), *values])


def _list_experiments() -> list[Experiment]:
    experiments = []

    def add_experiments(
        section: str, dataset: str, command: str, *variants: dict, seed_count: int = 1
    ) -> None:
        experiments.extend(
            Experiment(section, dataset, command, v, seed_count) for v in variants or [{}]
        )

    logistic_head = {"head.name": "logistic"}
    for table in TABLES[:3]:
        add_experiments("wasp", table, "train rmo-nn", {}, {"head.trainer": "adam"})
    small_images = {"data.size": 128}
    for images in ("busi", "idc"):
        add_experiments("wasp", images, "train cnn-rmo", small_images, small_images | logistic_head)
    add_experiments("lung", "lung", "tune ggo-mlp", {}, {"search.method": "random"})
    add_experiments("brain", "texture", "train ebs-svc")
    add_experiments("brain", "texture", "tune ebs-svc", {}, {"search.method": "random"})
    add_experiments("mammogram", "busi", "train eelm", {}, {"head.budget": 0}, logistic_head)
    random_init = {"model.pretrained": "false", "data.size": 96}
    for images in ("slices", "brain"):
        add_experiments("glioma", images, "train mnasnet-asco", random_init)
    for table in TABLES:
        add_experiments("tables", table, "train auto", {}, logistic_head, seed_count=3)
    for images, seed_count in (("brain", 1), ("idc", 1), ("breastmnist", 3)):
        add_experiments("images", images, "train auto", seed_count=seed_count)
    add_experiments("cases", "slices", "train auto", seed_count=3)
    add_experiments("cases", "slices", "train auto", {"data.site": "site"})
    add_experiments("cases", "usg", "train auto", seed_count=3)
    add_experiments("cases", "adrenal", "train auto")
    mask_crops = {"data.slices": "mask", "data.crop_to_mask": "true"}
    add_experiments("cases", "nodules", "train auto", mask_crops)
    add_experiments("regression", "hc18", "train auto")
    add_experiments("findings", "chest", "train auto")
    add_experiments("grades", "birads", "train auto", {}, {"data.ordered": GRADES}, seed_count=3)
    for name in SURVIVAL_TABLES:
        add_experiments("survival", f"survival_{name}", "train auto", {}, {"head.name": "linear"})
    return experiments


EXPERIMENTS = _list_experiments()
