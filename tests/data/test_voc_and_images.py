import numpy as np
import pytest
from PIL import Image

import probdet
from probdet.data.corruptions import KINDS, Corruption
from probdet.data.images import image_folder, image_size, read_image, with_found_files
from probdet.structures import Images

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


def page(*names, extra=""):
    box = "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    objects = "".join(f"<object><name>{name}</name>{box}</object>" for name in names)
    return f"<annotation>{extra}{objects}</annotation>"


def test_slips_do_not_renumber_voc_classes(write, tmp_path):
    for stem in "abc":
        write(f"annotations/day/{stem}.XML", page("bolt", "wing nut"))
    write("annotations/d.xml", page("blot", "wing\xa0nut", "Bolt"))
    gt = probdet.read_ground_truth(tmp_path)
    assert (gt.classes.names, len(gt.images)) == (("bolt", "wing nut", "blot"), 4)
    write("class_names.txt", "__ignore__\n_background_\nwing nut\nwasher\nbolt\n")
    gt = probdet.read_ground_truth(write("ImageSets/Main/x.txt", "day\\b.jpg  1\nd -1\n"))
    assert gt.classes.names == ("wing nut", "washer", "bolt", "blot")
    assert gt.images.file_name.tolist() == ["day/b.jpg", "d.jpg"]


def test_official_voc_counts_from_one_and_difficult_objects_are_trained_on(write):
    text = page("螺栓", extra="<source><database>The VOC2007 Database</database></source>")
    text = text.replace("</name>", "</name><difficult>1</difficult>")
    declaration = '<?xml version="1.0" encoding="gb2312"?>'
    gt = probdet.read_ground_truth(write("a.xml", (declaration + text).encode("gb2312")))
    assert (gt.box.tolist(), gt.classes.names) == ([[4, 4, 9, 9]], ("螺栓",))
    assert (gt.crowd.tolist(), gt.trainable.tolist()) == ([True], [True])


def test_files_are_found_under_stale_names(write, tmp_path):
    for name in ("JPEGImages/a.PNG", "JPEGImages/b.jpg", "JPEGImages/c.jpg", "Previews/a.jpg"):
        write(f"set/{name}", b"")
    names = ["a.jpg", "C:/old/B.jpg", "day1/c.jpg", "day2/c.jpg"]
    images = Images.of(names, names)
    folder = image_folder(images, str(tmp_path / "set"))
    assert folder.name == "JPEGImages"
    assert with_found_files(images, folder).file_name.tolist() == ["a.PNG", "b.jpg", *names[2:]]


@pytest.mark.parametrize(("low", "step"), [(0, 16), (7000, 2)], ids=["twelve bits", "thermal"])
def test_sixteen_bit_files_are_stretched(low, step, tmp_path):
    grey = np.arange(256, dtype=np.uint16).repeat(2)[None].repeat(8, 0)
    values = low + step * grey
    values[4, -1] = 65535  # a hot pixel
    Image.fromarray(values).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png")[..., 0], grey)
    old = read_image(tmp_path / "a.png", scaling="whole_range")
    np.testing.assert_array_equal(old[..., 0], np.rint(values / 257))


def test_twelve_bit_colour_is_stretched(tmp_path):
    cv2 = pytest.importorskip("cv2")
    colours = np.dstack([GREY, GREY[:, ::-1], GREY]).repeat(2, 1)
    colours[:2, :2], colours[-2:, -2:] = 0, 255
    cv2.imwrite(str(tmp_path / "a.png"), colours.astype(np.uint16) * 16)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), colours)


def test_the_annotated_size_tells_stored_pixels_from_turned_ones(tmp_path):
    exif, path = Image.Exif(), tmp_path / "a.jpg"
    exif[0x0112] = 6
    Image.new("RGB", (48, 32)).save(path, exif=exif)
    assert (
        read_image(path, (48, 32)).shape == read_image(path, ignore_exif=True).shape == (32, 48, 3)
    )
    assert read_image(path, (32, 48)).shape == read_image(path).shape == (48, 32, 3)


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
