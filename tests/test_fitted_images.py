import pytest

from probdet.data import Images, Metadata
from probdet.data.fitted_images import fitted_images
from probdet.data.records import no_predictions


@pytest.mark.parametrize(
    ("fitted", "name", "same"),
    [
        ("139.jpg", "val2017/139.jpg", True),
        ("139.jpg", "COCO_val2014_139.jpg", True),
        ("139.jpg", "export/any_prefix_139.jpg", True),
        ("cell_7.jpg", "images/cell_7.jpg", True),
        ("images/cell_7.jpg", "cell_7.jpg", True),
        ("139.jpg", "1139.jpg", False),
        ("val_7.jpg", "test_7.jpg", False),
        ("clip1/7.jpg", "clip2/7.jpg", False),
    ],
)
def test_images_are_known_by_name_whatever_their_ids(fitted, name, same):
    found = no_predictions(Metadata(fitted_on=Images.of([1], [fitted])), "")
    assert fitted_images(Images.of([1], [name]), found).tolist() == [same]
