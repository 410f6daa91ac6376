import numpy as np
import pytest
from PIL import Image

import probdet
from probdet.data.corruptions import KINDS, Corruption
from probdet.data.images import image_size, read_image

XML = """<annotation>
<filename>old name.png</filename><size><width>60</width><height>40</height></size>
<object><name>Zelle ä</name><difficult>0</difficult>
<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>30.5</xmax><ymax>20</ymax></bndbox>
<part><name>nucleus</name><bndbox><xmin>3</xmin><ymin>3</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>
</object></annotation>"""


@pytest.mark.parametrize(
    "saved",
    [
        XML,
        XML.replace("\n", "\r\n").encode("utf-8-sig"),
        ('<?xml version="1.0" encoding="UTF-16"?>' + XML).encode("utf-16"),
        ('<?xml version="1.0" encoding="windows-1252"?>' + XML).encode("cp1252"),
        "\n"
        + XML.replace("<name>", "<name>\n  ").replace("<annotation>", '<annotation xmlns="voc">'),
    ],
    ids=range(5),
)
def test_voc_as_editors_save_it(saved, write):
    write("Annotations/a.xml", saved)
    write("Annotations/b.xml", XML.replace("Zelle ä", "Other").replace(">0<", ">1<"))
    gt = probdet.read_ground_truth(
        write("ImageSets/Main/test.txt", "a\r\n\r\n".encode("utf-8-sig"))
    )
    assert gt.classes.names == ("Other", "Zelle ä")
    assert (gt.box.tolist(), gt.label.tolist(), gt.crowd.tolist()) == (
        [[1, 2, 30.5, 20]],
        [1],
        [False],
    )
    assert gt.images.to_lists() == {
        "id": ["a"],
        "file_name": ["a.png"],
        "width": [60],
        "height": [40],
    }


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (XML[:-20], "truncated"),
        (XML.replace("30.5", "30,5"), "object 0: <bndbox/xmax> must be a number"),
        (XML.replace("30.5", "0"), "negative size"),
        (
            '<!DOCTYPE a [<!ENTITY e SYSTEM "other.txt">]><annotation>&e;</annotation>',
            "not valid XML",
        ),
    ],
    ids=range(4),
)
def test_bad_voc_is_named(saved, message, write):
    with pytest.raises(probdet.InputError, match=f"a.xml.*{message}"):
        probdet.read_ground_truth(write("a.xml", saved))


def test_bccd(data):
    gt = probdet.read_ground_truth(data / "bccd")
    assert (len(gt.images), len(gt), gt.classes.names) == (364, 4888, ("Platelets", "RBC", "WBC"))
    assert (gt.area == 0).sum() == 2


GREY = np.tile(np.arange(0, 240, 5, dtype=np.uint8), (32, 1))


@pytest.mark.parametrize(
    "form", ["L.png", "P.png", "RGBA.png", "CMYK.jpg", "16.png", "16.tif", "turned.jpg"]
)
def test_image_forms(form, tmp_path):
    mode, image, exif = form.split(".")[0], Image.fromarray(GREY), Image.Exif()
    if mode == "turned":
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    else:
        image = (
            Image.fromarray(GREY.astype(np.uint16) * 257) if mode == "16" else image.convert(mode)
        )
    image.save(tmp_path / form, **({"exif": exif, "quality": 100} if form.endswith("jpg") else {}))
    np.testing.assert_allclose(read_image(tmp_path / form), np.dstack([GREY] * 3), atol=2)
    assert image_size(tmp_path / form) == (48, 32)


@pytest.mark.parametrize("kind", KINDS)
def test_corruptions_repeat_and_grow(kind):
    pixels = np.array(
        Image.fromarray(
            np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8)
        ).resize((64, 48))
    )
    mild, again, severe = (Corruption(level, kind)(pixels, "image") for level in (1, 1, 5))
    np.testing.assert_array_equal(mild, again)
    assert abs(severe - pixels.astype(int)).mean() > abs(mild - pixels.astype(int)).mean() > 0
