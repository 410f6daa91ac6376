"""Embed objects, search for similar ones, and find wrong labels and novel detections.

examples:
  probdet embed extract train.json --out labelled.parquet
  probdet embed extract predictions.parquet --images images/ --out detected.parquet
  probdet embed fit labelled.parquet --out embedding.json
  probdet embed apply embedding.json detected.parquet --out embedded.parquet
  probdet embed search embedded.parquet --row 17
  probdet embed audit labelled.parquet
  probdet embed novel embedded.parquet
"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from probdet import file_kinds
from probdet.cli import model_options, options
from probdet.cli.options import add_actions

if TYPE_CHECKING:
    import numpy as np

    from probdet.structures import Predictions


def add_arguments(parser: ArgumentParser) -> None:
    actions = add_actions(parser, _extract, _fit, _apply, _search, _audit, _novel)
    extract, fit, apply, search, audit, novel = actions
    extract.add_argument(
        "source", metavar="SOURCE", help="annotations, predictions or a CSV of views"
    )
    extract.add_argument("--gt", help="annotations, for predictions that name no images or classes")
    options.add_images(extract)
    options.add_score_threshold(extract, 0.5)
    model_options.add_network(extract)
    apply.add_argument("embedding", metavar="F", help="the embedding that `fit` wrote")
    for action in actions[1:]:
        action.add_argument(
            "objects", metavar="OBJECTS", help="a file that `extract` or `apply` wrote"
        )
    for action in (extract, fit, apply):
        action.add_argument("--out", required=True, metavar="F", help="the file to write")
    for action in (search, audit, novel):
        action.add_argument(
            "--limit", type=int, default=10, metavar="N", help="rows to list (default: 10)"
        )
    for action in (fit, audit):
        options.add_seed(action, "of the folds and the training")
    fit.add_argument(
        "--loss",
        choices=["center", "triplet-center"],
        default="center",
        help="the loss that is added to softmax (default: center)",
    )
    fit.add_argument("--weight", type=float, help="the weight of that loss")
    fit.add_argument("--margin", type=float, help="the margin of the triplet-center loss")
    fit.add_argument("--dimensions", type=int, help="the length of the embedding")
    query = search.add_mutually_exclusive_group(required=True)
    query.add_argument("--row", type=int, help="a row of OBJECTS, counted from 0")
    query.add_argument("--object-id", help="an object of a table of views")
    query.add_argument("--image", metavar="FILE", help="a picture of one object")
    search.add_argument("--embedding", metavar="F", help="with --image: the one applied to OBJECTS")
    model_options.add_device(search)
    audit.add_argument("--out", metavar="F", help="write OBJECTS with a `suspicion` column")


def run(args: Namespace) -> None:
    if getattr(args, "out", None):
        from probdet.data.io import prediction_format

        kind = file_kinds.EMBEDDING if args.action is _fit else file_kinds.PREDICTIONS
        options.check_outputs(args, out=kind)
        if kind == file_kinds.PREDICTIONS:
            prediction_format(args.out)
    args.action(args)


def _extract(args: Namespace) -> None:
    """Give each labelled or detected box a feature."""
    from probdet.data import write_predictions
    from probdet.retrieval.extraction import with_features

    objects = with_features(
        args.source, args.images, args.gt, args.score_threshold, args.network, args.device
    )
    write_predictions(objects, args.out)
    print(f"Wrote {len(objects)} boxes with features to {args.out}.")


def _fit(args: Namespace) -> None:
    """Learn an embedding by softmax plus the center or the triplet-center loss."""
    from probdet.data import read_predictions
    from probdet.retrieval.loss import triplet_center_loss
    from probdet.retrieval.training import fit_embedding

    given = {name: getattr(args, name) for name in ("weight", "margin", "dimensions", "seed")}
    given["metric"] = triplet_center_loss if args.loss == "triplet-center" else None
    settings = {name: value for name, value in given.items() if value is not None}
    embedding = fit_embedding(read_predictions(args.objects), **settings)
    embedding.save(args.out)
    print(f"Wrote an embedding of {len(embedding.classes)} classes to {args.out}.")


def _apply(args: Namespace) -> None:
    """Add the embedding, and each object's novelty and suspicion."""
    from probdet.data import read_predictions, write_predictions
    from probdet.retrieval import Embedding

    objects = Embedding.load(args.embedding).apply(read_predictions(args.objects))
    write_predictions(objects, args.out)
    print(f"Wrote {len(objects)} embedded boxes to {args.out}.")


def _search(args: Namespace) -> None:
    """List the objects most like a given one."""
    from probdet.data import read_predictions
    from probdet.retrieval import Index
    from probdet.retrieval.objects import rows_of

    objects = read_predictions(args.objects)
    index = Index(objects)
    if args.image:
        from probdet.retrieval.extraction import query_vector

        query = query_vector(objects, args.image, args.embedding, args.device)
        rows, similarity = index.like(query, args.limit)
    else:
        row = args.row if args.object_id is None else rows_of(objects, args.object_id)[0]
        rows, similarity = index.like_row(row, args.limit)
    _show(objects, "similarity", rows, similarity)


def _audit(args: Namespace) -> None:
    """List the labels that are most likely wrong."""
    from probdet.data import read_predictions, write_predictions
    from probdet.retrieval.training import audit_labels

    objects = read_predictions(args.objects)
    suspicion = audit_labels(objects, args.seed)
    _show_highest(objects, "suspicion", suspicion, args.limit)
    if args.out:
        write_predictions(objects.with_extras(suspicion=suspicion), args.out)


def _novel(args: Namespace) -> None:
    """List the detections farthest from every known class."""
    from probdet.data import read_predictions
    from probdet.retrieval.objects import column

    objects = read_predictions(args.objects)
    novelty = column(objects, "novelty", "run `probdet embed apply`")
    _show_highest(objects, "novelty", novelty, args.limit)


def _show_highest(objects: "Predictions", name: str, values: "np.ndarray", limit: int) -> None:
    import numpy as np

    from probdet.retrieval.objects import object_index

    rows = np.unique(object_index(objects), return_index=True)[1]
    rows = rows[np.argsort(-values[rows])][: min(limit, np.isfinite(values[rows]).sum())]
    _show(objects, name, rows, values[rows])


def _show(objects: "Predictions", name: str, rows: "np.ndarray", values: "np.ndarray") -> None:
    from probdet.evaluation.tables import table

    shown = objects[rows]
    boxes = (" ".join(f"{x:.0f}" for x in box) for box in shown.mean)
    cells = zip(rows, shown.image_id, shown.class_name, boxes, values.tolist(), strict=True)
    print(table(["row", "image", "class", "box", name], cells))
