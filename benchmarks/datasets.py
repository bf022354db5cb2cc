"""The real data sets: their groups, their test rows and their scores. nbs/figures.md lists the sources."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from sklearn.model_selection import GroupKFold, KFold

import proteinkappa as pk

DATASET_NAMES = ["aptos", "knee", "odir", "cell-lines", "yeast", "hpa-fields", "eyepacs", "leaves"]
GRADED_DATASET_NAMES = ["aptos", "knee", "eyepacs", "leaves"]


def read_table(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def read_groups(data: Path, name: str) -> pd.Series | None:
    """The patient, gene or microscope field of each training row, where the data set records one."""
    table = read_table(data / name / "train.csv")
    if name in ("odir", "eyepacs"):
        return table.iloc[:, 0].str.partition("_")[0]
    return table.get("patient", table.get("field", table.get("gene")))


def create_competition(data: Path, name: str, directory: Path) -> tuple[Path, pd.DataFrame]:
    """A competition directory and its test labels.

    The test rows are APTOS's own, each yeast protein's third field, or a fifth of the patients, genes or images.
    """
    if name == "aptos":
        return data / name, read_table(data / "aptos-test-grades.csv")
    table = read_table(data / name / "train.csv")
    table = table[["id", "severity"]] if name == "leaves" else table
    if name == "yeast":
        train, test = table[~table.field.str.endswith("-3")], table[table.field.str.endswith("-3")]
    else:
        groups = read_groups(data, name)
        splits = (
            KFold(5, shuffle=True, random_state=0).split(table)
            if groups is None
            else GroupKFold(5).split(table, groups=groups)
        )
        train, test = (table.iloc[rows] for rows in next(splits))
    source = "train" if (data / name / "train").is_dir() else "train_images"
    for subdirectory, part in [(source, train), (source.replace("train", "test"), test)]:
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        ids = set(part.iloc[:, 0])
        for path in (data / name / source).iterdir():
            if path.stem in ids or path.stem.rpartition("_")[0] in ids:
                shutil.copy(path, directory / subdirectory)
    train.to_csv(directory / "train.csv", index=False)
    test.iloc[:, :2].assign(**{test.columns[1]: "0"}).to_csv(directory / "sample_submission.csv", index=False)
    return directory, test


def score_submission(name: str, submission: Path, test_labels: pd.DataFrame) -> pk.Estimate:
    """Kappa or macro F1 of `submission`. The first two columns of both tables are the id and the label."""
    actual, predicted = (
        table.set_index(table.columns[0]).iloc[:, 0] for table in (test_labels, read_table(submission))
    )
    predicted = predicted[actual.index]
    if name in GRADED_DATASET_NAMES:
        return pk.estimate_kappa(predicted.astype(int), actual.astype(int))
    targets = actual.str.get_dummies(" ")
    return pk.estimate_f1(predicted.str.get_dummies(" ").reindex(columns=targets.columns, fill_value=0), targets)


def score_other_cameras(data: Path, run: pk.Run) -> Iterator[tuple[str, pk.Estimate]]:
    """Kappa of an APTOS run on photographs from other cameras."""
    for name, table_pattern, images in [("idrid", "*.csv", "images"), ("odir", "grades.csv", "train_images")]:
        table = read_table(next((data / name).glob(table_pattern)))
        predictions = run.predictor.predict([data / name / images / f"{id}.jpg" for id in table.iloc[:, 0]])
        yield name, pk.estimate_kappa(predictions.to_frame().predicted, table.iloc[:, 1].astype(int))
