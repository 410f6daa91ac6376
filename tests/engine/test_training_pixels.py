"""Training and prediction see the pixels and the objects that the annotations mean."""

from pathlib import Path

import numpy as np
from PIL import Image

import probdet
from probdet.data.sources import ImageSource
from probdet.engine.datasets import load_datasets
from probdet.engine.loader import TrainingSet
from probdet.modeling.config import default_config

RELEASED = Path(__file__).parents[1] / "released" / "v1"
PAGE = """<annotation><filename>a.jpg</filename><object><name>bolt</name><difficult>1</difficult>
<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>20</xmax><ymax>20</ymax></bndbox></object></annotation>"""


def training_set(dataset):
    cfg = default_config()
    cfg.DATASETS.TRAIN, cfg.INPUT.MIN_SIZE_TRAIN = (str(dataset),), (32,)
    return TrainingSet(cfg, load_datasets(cfg, "TRAIN"))


def test_a_difficult_object_in_a_renamed_twelve_bit_file_is_trained_on(write, tmp_path):
    write("Annotations/a.xml", PAGE)
    values = np.full((32, 32), 1000, np.uint16)
    values[5:20, 5:20] = 3000
    Image.fromarray(values).save(write("JPEGImages/a.PNG", b""))
    example = training_set(tmp_path)[0, 0]
    assert (len(example["instances"]), example["image"].max()) == (1, 255)


def test_data_yaml_is_trained_on_its_training_split(write):
    for split in ("train", "val"):
        write(f"labels/{split}/{split}.txt", "0 .5 .5 .5 .5")
        Image.new("RGB", (32, 32)).save(write(f"images/{split}/{split}.jpg", b""))
    examples = training_set(write("data.yaml", "train: images/train\nval: images/val\nnames: [a]"))
    assert [example.path.name for example in examples.examples] == ["train.jpg"]


def test_open_images_boxes_are_on_the_stored_pixels(write):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (48, 32)).save(write("a.jpg", b""), exif=exif)
    boxes = write("bbox.csv", "ImageID,LabelName,XMin,XMax,YMin,YMax\na,/m/1,0,1,0,1\n")
    assert ImageSource.of(probdet.read_ground_truth(boxes)).read(0).shape == (32, 48, 3)
    assert training_set(boxes)[0, 0]["image"].shape == (3, 32, 48)


def test_a_released_model_keeps_its_scaling():
    predictor = probdet.Predictor.load(RELEASED / "detr.pth")
    values = np.asarray(Image.open(RELEASED / "scene.png").convert("RGB")).astype(np.uint16) * 16
    expected = predictor(np.rint(values / 257).astype(np.uint8))
    assert len(expected)
    np.testing.assert_array_equal(predictor(values).mean, expected.mean)
