"""Recognise objects from several views, and propose where to look next.

VIEWS is a CSV of object_id, image, x1, y1, x2, y2, polar, azimuth and label, of which the first
two are required; or the result of `probdet embed extract` on one.

examples:
  probdet multiview fit train_views.csv --out multiview.json
  probdet multiview fuse multiview.json views.csv --steps 2
"""

from argparse import ArgumentParser, Namespace

from probdet import file_kinds
from probdet.cli import model_options, options
from probdet.cli.options import add_actions


def add_arguments(parser: ArgumentParser) -> None:
    fit, fuse = add_actions(parser, _fit, _fuse)
    fuse.add_argument("model", metavar="F", help="the model that `fit` wrote")
    for action in (fit, fuse):
        action.add_argument("views", metavar="VIEWS", help="a CSV with a row for each view")
        options.add_images(action)
    fit.add_argument("--out", required=True, metavar="F", help="the .json file to write")
    options.add_seed(fit, "of the folds and the training")
    model_options.add_network(fit)
    fuse.add_argument("--object-id", help="only this object")
    fuse.add_argument(
        "--weights",
        default="predicted",
        help="weight pairs of views by their predicted quality (predicted, the default), "
        "by the mean quality of their relative pose (lambda), or equal",
    )
    fuse.add_argument(
        "--plan",
        default="predicted",
        help="the quality that a path maximises: predicted (default) or lambda",
    )
    fuse.add_argument("--steps", type=int, default=1, help="how many moves to propose")
    model_options.add_device(fuse)
    fuse.add_argument(
        "--json", metavar="F", help="write each object's class probabilities and path here"
    )


def run(args: Namespace) -> None:
    args.action(args)


def _fit(args: Namespace) -> None:
    """Fit the pair model on labelled views."""
    from probdet.multiview.training import fit_pair_model
    from probdet.retrieval.extraction import with_features

    options.check_outputs(args, out=file_kinds.MULTIVIEW_MODEL)
    views = with_features(args.views, args.images, None, 0, args.network, args.device)
    model = fit_pair_model(views, args.seed)
    model.save(args.out)
    print(
        f"Wrote a model of {len(model.classes)} classes and {len(model.poses)} poses to {args.out}."
    )


def _fuse(args: Namespace) -> None:
    """Give each object's class, and the next poses to see it from."""
    from probdet.evaluation.tables import table
    from probdet.files import write_json
    from probdet.multiview import PairModel
    from probdet.multiview.observer import recognise
    from probdet.retrieval.extraction import with_features
    from probdet.retrieval.objects import rows_of

    options.check_outputs(args, json=file_kinds.FUSED_VIEWS)
    model = PairModel.load(args.model)
    views = with_features(args.views, args.images, None, 0, model.model or None, args.device)
    views = views if args.object_id is None else views[rows_of(views, args.object_id)]
    results = recognise(model, views, args.weights, args.plan, args.steps)
    rows = []
    for result in results:
        path = " ".join(f"({polar:g}, {azimuth:g})" for polar, azimuth in result["path"])
        cells = (result[key] for key in ("object_id", "views", "class"))
        rows.append([*cells, max(result["belief"]), path or None])
    print(table(["object", "views", "class", "probability", "next (polar, azimuth)"], rows))
    if args.json:
        write_json(args.json, {"version": 1, "classes": model.classes, "objects": results})
