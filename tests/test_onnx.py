"""An exported predictor gives the torch predictor's results, without importing torch."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import TINY, python

import proteinkappa as pk


def test_a_blend_of_sizes_heads_and_views_exports_whole(eyes, eyes_run, tmp_path, cli):
    options = TINY | {"size": 48, "head": "cumulative", "pool": "gem", "tta": "random"}
    other = pk.train(eyes, tmp_path / "other", epochs=1, valid_ids=eyes_run.path / "oof.csv", **options)
    run, path = pk.blend([eyes_run, other], tmp_path / "blend", weights=[1, 3]), tmp_path / "model.onnx"
    assert cli("export", run.path, "--out", path)[0] == 0
    exported = pk.load_predictor(path)
    actual, expected = exported.predict(eyes), run.predictor.predict(eyes)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-3)
    np.testing.assert_allclose(exported.extract_embeddings(eyes), run.predictor.extract_embeddings(eyes), atol=1e-3)
    np.testing.assert_allclose(actual.outlier_scores, expected.outlier_scores, rtol=1e-2)
    assert b"train_images" not in path.read_bytes() and b"site-packages" not in path.read_bytes()

    code = "import sys; from proteinkappa.cli.main import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    assert python(code, "predict", path, eyes, "--out", tmp_path / "out.csv").split()[-1] == "False"
    assert (tmp_path / "out.csv").read_text() == expected.write_submission(tmp_path / "expected.csv").read_text()
    with pytest.raises(pk.InputError, match="are fixed"):
        exported.predict(eyes, tta="none")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(pk.InputError, match="truncated"):
        pk.load_predictor(path)


def test_a_multilabel_predictor_exports(cells, cells_run, tmp_path):
    predictor = cells_run.predictor
    predictor.members = [replace(member, tta="dihedral") for member in predictor.members]
    exported = pk.load_predictor(pk.export_onnx(predictor, tmp_path / "model.onnx"))
    expected = predictor.predict(cells).scores
    assert abs(expected - predictor.predict(cells, tta="none").scores).max() > 1e-4
    np.testing.assert_allclose(exported.predict(cells, bs=1).scores, expected, atol=1e-5)
    pk.export_onnx(predictor, tmp_path / "model.onnx")  # An earlier export is replaced


def test_another_programs_file_is_not_replaced(eyes_run, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"other")
    with pytest.raises(pk.InputError, match="is not an earlier export as"):
        pk.export_onnx(eyes_run.predictor, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_bytes() == b"other"
