"""The parts of a graph that are not traced from NumPy, against Pillow, SciPy and LAPACK."""

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import ndtr, ndtri

from probdet.distributions.gaussian import square_root
from probdet.distributions.normal import normal_cdf, normal_quantile
from probdet.inference.export.resizing import resize
from probdet.inference.export.tracing import Graph
from probdet.inference.sizes import ResizeRule


def traced(function, dtype, shape):
    graph = Graph()
    model = graph.model({"y": function(graph.input("x", dtype, shape))}, "n")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda x: session.run(None, {"x": x})[0]


@pytest.mark.parametrize("rounding", ["nearest", "down"])
def test_resizing_equals_pillows_in_every_pixel(rounding):
    rule, rng = ResizeRule(80, 133, rounding), np.random.default_rng(0)
    in_graph = traced(lambda image: resize(image, rule), np.uint8, ("height", "width", 3))
    unusual = [(1, 1), (80, 100), (1, 500), (500, 1), (700, 6), (160, 160), (1200, 900)]
    for height, width in [*unusual, *rng.integers(2, 400, (40, 2))]:
        pixels = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
        size = [int(side) for side in rule.resized(height, width)]
        expected = Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR)
        np.testing.assert_array_equal(in_graph(pixels), expected, err_msg=f"{height} x {width}")


def test_the_normal_distribution_keeps_its_digits_in_the_tails():
    z = np.linspace(-37, 8, 2001)
    probability = ndtr(z)
    for cdf in (normal_cdf, traced(normal_cdf, float, ["n"])):
        np.testing.assert_allclose(cdf(z), probability, rtol=1e-9)
    for quantile in (normal_quantile, traced(normal_quantile, float, ["n"])):
        np.testing.assert_allclose(quantile(probability), ndtri(probability), rtol=0, atol=1e-8)


def test_square_roots_of_singular_and_diagonal_matrices():
    factor = np.random.default_rng(0).normal(size=(200, 4, 4)) * [100, 1, 0.1, 0]
    matrices = np.concatenate([factor @ factor.mT, [np.eye(4), np.zeros((4, 4)), np.ones((4, 4))]])
    roots = traced(square_root, float, ["n", 4, 4])(matrices)
    np.testing.assert_allclose(roots, square_root(matrices), atol=1e-5)


@pytest.mark.parametrize(
    "function", [lambda x: x if x.any() else -x, lambda x: x + np.ones(len(x)), np.sort, list]
)
def test_code_that_cannot_be_traced_fails_and_gives_no_wrong_graph(function):
    with pytest.raises(TypeError):
        function(Graph().input("x", float, ["n"]))
