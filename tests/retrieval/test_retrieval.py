import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

import probdet
from probdet.evaluation.metrics.shift import auroc
from probdet.retrieval import Index, triplet_center_loss
from probdet.retrieval.loss import center_loss
from probdet.retrieval.search import mean_average_precision, unit
from probdet.retrieval.training import audit_labels, fit_embedding
from probdet.structures import Classes, Metadata, Predictions


def objects(count, seed, classes=4):
    """The class is in a few channels, under larger noise in the others."""
    rng = np.random.default_rng(seed)
    label = np.arange(count) % classes
    features = rng.normal(size=(count, 32)) * np.r_[[0.2] * 8, [1] * 24] + 1.5 * np.eye(32)[label]
    metadata = Metadata(Classes(tuple(range(8)), tuple("abcdefgh")))
    return Predictions(
        np.arange(count),
        label,
        np.ones(count),
        np.tile([0.0, 0, 9, 9], (count, 1)),
        extras={"feature": features.astype("f4")},
        metadata=metadata,
    )


def test_triplet_center_loss_known_values():
    centers = torch.tensor([[0.0, 0], [4, 0], [0, 10]], requires_grad=True)
    features, labels = torch.tensor([[1.0, 0], [-9, 0], [1, 0]]), torch.tensor([0, 0, 1])
    loss = triplet_center_loss(features, labels, centers, 5)
    assert loss.tolist() == [0.5 + 5 - 4.5, 0, 4.5 + 5 - 0.5]
    assert torch.autograd.grad(loss[0], centers)[0].tolist() == [[-1, 0], [-3, 0], [0, 0]]
    assert triplet_center_loss(features, 0 * labels, centers[:1], 5).tolist() == [0, 0, 0]
    assert triplet_center_loss(features[:0], labels[:0], centers, 5).shape == (0,)


def test_map_and_auroc_equal_scikit_learns():
    found = objects(40, 0)
    vectors, label, group = unit(found.extras["feature"]), found.category_id, np.arange(40) // 8
    expected = [
        average_precision_score((label == k)[group != g], (vectors @ v)[group != g])
        for v, k, g in zip(vectors, label, group, strict=True)
    ]
    assert mean_average_precision(vectors, label, group) == pytest.approx(np.mean(expected))
    values = vectors[:, 0].round(1)
    assert auroc(values[label == 0], values[label > 0]) == pytest.approx(
        roc_auc_score(label == 0, values)
    )


@pytest.mark.parametrize("metric", [center_loss, triplet_center_loss])
def test_an_embedding_beats_raw_features_and_finds_novelty(metric):
    embedding, held = fit_embedding(objects(400, 0), metric=metric), objects(200, 1)
    embedded = embedding.apply(held)
    raw, learned = (
        mean_average_precision(embedded.extras[name], held.category_id)
        for name in ("feature", "embedding")
    )
    assert learned > 0.9 > 0.6 > raw
    wider = embedding.apply(objects(200, 2, classes=5))
    new = wider.category_id == 4
    assert auroc(wider.extras["novelty"][new], wider.extras["novelty"][~new]) > 0.9
    assert np.isnan(wider.extras["suspicion"]).tolist() == new.tolist()
    with pytest.raises(probdet.InputError, match="are of another"):
        embedding.apply(held.with_metadata(applied={"features": "another"}))


def test_a_large_weight_does_not_collapse_unnoticed():
    train, held = objects(400, 0), objects(200, 1)
    vectors = fit_embedding(train, weight=1000, metric=triplet_center_loss)(held.extras["feature"])
    assert mean_average_precision(vectors, held.category_id) > 0.9
    # The center loss alone is least where all is one point. With many classes it gets there.
    clear = objects(400, 0, classes=8)
    clear = clear.replace(extras={"feature": np.tile(clear.extras["feature"][:, :8], 8)})
    with pytest.raises(probdet.InputError, match="collapses"):
        fit_embedding(clear, weight=1e6, dimensions=2, metric=center_loss)


def test_the_audit_finds_flipped_labels_and_spares_a_lone_class():
    found = objects(300, 0)
    label = np.r_[(found.category_id[:30] + 1) % 4, found.category_id[30:-1], 7]
    suspicion = audit_labels(found.replace(category_id=label))
    assert auroc(suspicion[:30], suspicion[30:-1]) > 0.95
    assert np.isnan(suspicion[-1])


def test_search_gives_each_other_object_once():
    found = objects(60, 0)
    found = found.replace(extras=found.extras | {"object_id": np.arange(60) // 3})
    rows, similarity = Index(found).like_row(4, 100)
    cosines = unit(found.extras["feature"]) @ unit(found.extras["feature"][4])
    np.testing.assert_allclose(
        similarity, np.sort(np.delete(cosines.reshape(20, 3).max(1), 1))[::-1], atol=1e-6
    )
    np.testing.assert_allclose(cosines[rows], similarity, atol=1e-6)


def test_from_the_command_line(scenes, probdet_cli, tmp_path):
    labelled = tmp_path / "a.parquet"
    embedding = tmp_path / "e.json"
    embedded = tmp_path / "b.parquet"
    probdet_cli(
        "embed", "extract", scenes["val"], "--out", labelled, "--network", "timm/resnet18.a1_in1k"
    )
    probdet_cli("embed", "fit", labelled, "--out", embedding)
    probdet_cli("embed", "apply", embedding, labelled, "--out", embedded)
    found = probdet.read_predictions(embedded)
    assert probdet_cli("embed", "search", embedded, "--row", 0).count(found.class_name[0]) == 10
    assert "suspicion" in probdet_cli("embed", "audit", labelled)
    assert "novelty" in probdet_cli("embed", "novel", embedded)
    picture = ["embed", "search", embedded, "--image", scenes["val"].with_name("val_00000.png")]
    assert "similarity" in probdet_cli(*picture, "--embedding", embedding)
    assert "--embedding must name" in probdet_cli(*picture, status=2)
    assert "rows 0 to" in probdet_cli("embed", "search", embedded, "--row", 9999, status=2)


def test_a_detectors_own_embedding_separates_its_classes(trained):
    found = probdet.read_predictions(
        trained("faster_rcnn") / "inference/annotations/predictions.parquet"
    )
    found = found[found.score > 0.5]
    assert (
        mean_average_precision(found.extras["embedding"], found.category_id, found.image_id) > 0.9
    )
