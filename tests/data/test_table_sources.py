"""Sources that are labelled by CSV or JSON Lines tables."""

import contextlib
import json
import os
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kd_jax import data
from kd_jax.errors import UserError

CANONICAL_CSV = "image,label\nimg/0.png,big cat\nimg/1.png,big cat\nimg/2.png,dog\n"


def write_files(source_directory, files):
    """Writes text files. Detection never decodes an image, so the image files can be empty."""
    for relative_path, file_text in files.items():
        (source_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (source_directory / relative_path).write_bytes(file_text.encode() if isinstance(file_text, str) else file_text)


def get_label_names(source):
    if source.label_type == "multi":
        return [
            {class_name for class_name, is_present in zip(source.classes, label) if is_present}
            for label in source.labels
        ]
    return [source.classes[label] for label in source.labels]


def list_examples(source_directory, **options):
    """Returns the (label, split) of each relative image path."""
    source = data.open_source(source_directory, data.SourceOptions(**options))
    paths = (os.path.relpath(file, source_directory) for file in source.files)
    return dict(zip(paths, zip(get_label_names(source), source.splits)))


def format_csv(header, *rows):
    """Prefixes each row with the path of an image."""
    return "\n".join([f"image,{header}", *(f"img/{index}.png,{row}" for index, row in enumerate(rows))])


@pytest.fixture(scope="module")
def read_csv(tmp_path_factory):
    source_directory = tmp_path_factory.mktemp("tables")
    write_files(source_directory, {f"img/{index}.png": "" for index in range(30)})

    def open_csv_source(csv_text, **options):
        write_files(source_directory, {"labels.csv": csv_text})
        return data.open_source(source_directory / "labels.csv", data.SourceOptions(**options))

    return open_csv_source


@pytest.mark.parametrize(
    "csv_text",
    [
        CANONICAL_CSV,
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace(",", ";"),
        "sep=\t\n" + CANONICAL_CSV.replace(",", "\t"),
        "My pets, 2026,\n\n" + CANONICAL_CSV.replace("\n", "\n,\n"),
        CANONICAL_CSV.replace("image,label", "File, CLASS").replace(",", " , "),
        CANONICAL_CSV.replace("/", "\\").replace("big cat", '"big cat"'),
        CANONICAL_CSV.partition("\n")[2],
        CANONICAL_CSV + "img/2.png,dog\n",
        ",label,photo,notes\n0,dog,img/2.png,\n1,big cat,img/0.png,blurred\n2,big cat,img/1.png,\n",
        CANONICAL_CSV.replace("img/", ""),
        CANONICAL_CSV.replace(".png", ""),
        "id,breed\n0.0,big cat\n1.0,big cat\n2.0,dog\n",
        "id,breed\n0,big cat\n1,big cat\n2,dog\n",
        ",id,breed,age\n0,2,dog,1\n1,0,big cat,4\n2,1,big cat,5\n",
        format_csv("label,class_name", "1,big cat", "1,big cat", "0,dog"),
        format_csv("Class Id,Label Name", "1,big cat", "1.0,big cat", "0,dog"),
        format_csv("target,species,width", "1,big cat,5", "1,big cat,6", "0,dog,7"),
        format_csv("big cat,dog", "1,0", "1,0", "0,1"),
        format_csv("labels", "big cat", "big cat", "dog"),
        format_csv("labels", "['big cat']", "['big cat']", "['dog']"),
    ],
)
def test_csv_variants_produce_the_canonical_labels(read_csv, csv_text):
    assert get_label_names(read_csv(csv_text)) == ["big cat", "big cat", "dog"]


@pytest.mark.parametrize(
    "csv_text",
    [
        format_csv("labels", "a b", "b", ""),
        format_csv("Tags", '"a, b"', "b", ""),
        format_csv("label", "a;b", "b", ""),
        format_csv("Finding Labels", "a|b", "b", ""),
        format_csv("labels", "\"['a', 'b']\"", "['b']", "[]"),
        format_csv("label", '"[""a"", ""b""]"', '"[""b""]"', "[]"),
        format_csv("label", "['a' 'b']", "['b']", "[]"),
        format_csv("label", "\"('a', 'b')\"", "\"('b',)\"", "()"),
        format_csv("label", "\"{'a', 'b'}\"", "{'b'}", "set()"),
        format_csv("label", '"[a, b]"', "[b]", ""),
        format_csv("a,b", "1,1", "0,1", "0,0"),
        format_csv("a,b", "1.0,1.00E+00", "0.0,1.0", ",0.0"),
        "image;a;b\nimg/0.png;TRUE;1,0\nimg/1.png;FALSE;yes\nimg/2.png;False;no\n",
    ],
)
def test_csv_variants_produce_the_canonical_label_sets(read_csv, csv_text):
    assert get_label_names(read_csv(csv_text)) == [{"a", "b"}, {"b"}, set()]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("0", "0.0", "1.0", "1.00E+00", '"1,0"'), ["0", "0", "1", "1", "1"]),
        (("0E+00", "1E+00"), ["0", "1"]),
        (("007", "1.10", "1.1"), ["007", "1.10", "1.1"]),
        (('"[1, 0, 1]"', '"[0, 1, 0]"'), [{"0", "2"}, {"1"}]),
        (("[1. 0. 1.]", "[0. 1. 0.]"), [{"0", "2"}, {"1"}]),
        (("1 0 1", "0 1 0"), [{"0", "2"}, {"1"}]),
        (('"[True, False]"', '"[False, True]"'), ["0", "1"]),
        (('"[0, 1]"', "[1]", '"[1, 3]"'), [{"0", "1"}, {"1"}, {"1", "3"}]),
        (("16 0", "7"), [{"16", "0"}, {"7"}]),
        (('"tench, Tinca tinca"', "goldfish"), ["tench, Tinca tinca", "goldfish"]),
        (("hot dog", "dog"), ["hot dog", "dog"]),
    ],
)
def test_label_cells_are_parsed_by_their_format(read_csv, cells, expected):
    assert get_label_names(read_csv(format_csv("label", *cells))) == expected


@pytest.mark.parametrize(
    ("header", "cells", "label_sets"),
    [
        (
            "labels",
            ["red apple", "green apple", "red pepper"],
            [{"red", "apple"}, {"green", "apple"}, {"red", "pepper"}],
        ),
        ("labels", ["hot dog", "dog"], [{"hot", "dog"}, {"dog"}]),
        ("label", ["Smith;Ann", "Smith;Bo"], [{"Smith", "Ann"}, {"Smith", "Bo"}]),
    ],
)
def test_label_type_resolves_ambiguous_cells(read_csv, header, cells, label_sets):
    csv_text = format_csv(header, *cells)
    with pytest.raises(UserError, match=r"data\.label_type=single or data\.label_type=multi"):
        read_csv(csv_text)
    assert get_label_names(read_csv(csv_text, label_type="single")) == cells
    assert get_label_names(read_csv(csv_text, label_type="multi")) == label_sets


@pytest.mark.parametrize(
    ("csv_text", "options", "expected"),
    [
        (format_csv("kind,colour", "cat,red", "dog,red"), {"label_column": "Kind"}, ["cat", "dog"]),
        (format_csv("a,b,age", "1,1,7", "0,1,8"), {"label_column": "a,b"}, [{"a", "b"}, {"b"}]),
        (format_csv("label", "a b+c", "c"), {"label_separator": "+"}, [{"a b", "c"}, {"c"}]),
        (format_csv("a,b", "1,0", "0,1"), {"label_type": "multi"}, [{"a"}, {"b"}]),
        (format_csv("label,set", "a,x", "b,y"), {"split_column": "none"}, ["a", "b"]),
        ("left,right,label\n0,2,a\n1,1,b\n2,0,c", {"image_column": "right"}, ["c", "b", "a"]),
    ],
)
def test_options_override_column_detection(read_csv, csv_text, options, expected):
    assert get_label_names(read_csv(csv_text, **options)) == expected


@pytest.mark.parametrize(
    ("column", "cells", "options", "expected"),
    [
        ("split", ("train", "Training", "VALID"), {}, "val"),
        ("partition", ("train", "train", "test"), {}, "test"),
        ("Usage", ("Training", "Training", "PublicTest"), {}, "test"),
        ("is_valid", ("False", "False", "True"), {}, "val"),
        ("isTest", ("0", "0", "1"), {}, "test"),
        ("is_training_image", ("1", "1", "0"), {}, "test"),
        ("test", ("0", "0", "1"), {"split_column": "test"}, "test"),
        ("fold", ("0", "1.0", "2"), {"split_column": "fold", "split_map": ("0=train", "1=train", "2=val")}, "val"),
    ],
)
@pytest.mark.parametrize(("header", "rows"), [("label", ("a", "b", "a")), ("a,b", ("1,1", "0,1", "0,0"))])
def test_split_column_produces_the_splits(read_csv, column, cells, options, expected, header, rows):
    source = read_csv(format_csv(f"{header},{column}", *map(",".join, zip(rows, cells))), **options)
    assert source.splits.tolist() == ["train", "train", expected]
    assert source.classes == ("a", "b")


@pytest.mark.parametrize(
    ("csv_text", "message"),
    [
        (CANONICAL_CSV + "img/99.png,dog\n", "Line 5 .* not a file"),
        (CANONICAL_CSV + "3.png,dog\n", "Line 5 .* not a file"),
        ("id,label\n99,a\n0,a\n1,b\n", "Line 2 .* not a file"),
        (CANONICAL_CSV + "img/3.png,\n", "Line 5 .* no label"),
        *((format_csv("label", "0.0", cell), "Line 3 .* no label") for cell in ("nan", "n/a", "inf", "#DIV/0!")),
        (format_csv("label", "bus", "bus."), "final period"),
        (format_csv("label", "0", "０"), "differ only"),
        (format_csv("label", "bus", "bus\0"), "control character"),
        (CANONICAL_CSV + "img/2.png,big cat\n", "Line 5 .* again"),
        (CANONICAL_CSV + "img/3.png,Dog\n", "letter case"),
        (CANONICAL_CSV + "img/3.png,dog,cat\n", "Line 5 .* more cells"),
        (format_csv("kind,colour", "cat,red"), "Cannot infer the label column.* data.label_column"),
        (format_csv("label,class_name", "0,cat", "0,dog"), "data.label_column"),
        (format_csv("a,b", "1,0", "0,0.5"), "line 3 .* 'b' is '0.5'"),
        (format_csv("label", '"[0.2, 0.8]"'), "Line 2 .* Soft labels"),
        (format_csv("label", "[1 0 0]", "[0 1 0]", "[0 1]"), "Line 4 .* 3 values"),
        (format_csv("text", *(f"caption{index}" for index in range(30))), "30 distinct values.* data.label_column"),
        (format_csv("label,partition", "a,0", "b,1"), "Line 2 .* data.split_map"),
        (format_csv("label,test", "a,0", "b,1"), "data.split_column=test"),
        (format_csv("label,is_valid", "a,1", "b,1"), "data.split_column=is_valid"),
        ("left,right,label\n0,1,a\n1,0,b", "data.image_column"),
        (CANONICAL_CSV.encode("utf-16"), "UTF-8"),
        ("", "no row"),
    ],
)
def test_invalid_or_ambiguous_csv_raises_descriptive_error(read_csv, csv_text, message):
    with pytest.raises(UserError, match=message):
        read_csv(csv_text)


CSV_TOKENS = ["img/0.png", "img/1.png", *",,;\n\n\"'[] 01\0é", "label", "labels", "split", "test", "is_valid"]


@given(
    st.sampled_from(["", "image,label\nimg/0.png,", "image,labels,split\nimg/0.png,"]),
    st.lists(st.sampled_from(CSV_TOKENS), max_size=25),
)
def test_arbitrary_csv_produces_a_source_or_user_error(read_csv, prefix, tokens):
    with contextlib.suppress(UserError):
        source = read_csv(prefix + "".join(tokens))
        assert len(source.files) == len(source.labels) > 0


def test_csv_paths_match_decomposed_unicode_file_names(tmp_path):
    filename = unicodedata.normalize("NFD", "café.png")
    write_files(tmp_path, {filename: "", "b.png": "", "labels.csv": "image,label\ncafé.png,a\nb.png,b"})
    assert list_examples(tmp_path) == {filename: ("a", "train"), "b.png": ("b", "train")}


def test_image_directory_resolves_ambiguous_ids(tmp_path):
    images = {f"{directory_name}/{image_id}.png": "" for directory_name in ("large", "small") for image_id in "xy"}
    write_files(tmp_path, images | {"labels.csv": "id,label\nx,a\ny,b"})
    with pytest.raises(UserError, match=r"Line 2 .* data\.image_directory"):
        data.open_source(tmp_path / "labels.csv")
    assert list(list_examples(tmp_path, image_directory="small")) == ["small/x.png", "small/y.png"]


def format_jsonl(*records):
    return "\n".join(json.dumps({"file_name": filename, "label": label}) for filename, label in records)


SPLIT_EXAMPLES = {"train/0.jpg": ("apple", "train"), "train/1.jpg": ("test", "train"), "valid/0.jpg": ("test", "val")}


@pytest.mark.parametrize(
    "tables",
    [
        {
            "train/_classes.csv": "filename, apple, test\n0.jpg, 1, 0\n1.jpg, 0, 1",
            "valid/_classes.csv": "filename, test, apple\n0.jpg, 1, 0",
        },
        {
            "train/metadata.csv": "file_name,label\n0.jpg,apple\n1.jpg,test",
            "valid/metadata.csv": "file_name,label\n0.jpg,test",
        },
        {
            "train/metadata.jsonl": format_jsonl(("0.jpg", "apple"), ("1.jpg", "test")),
            "valid/metadata.jsonl": format_jsonl(("0.jpg", "test")),
        },
        {"metadata.jsonl": format_jsonl(*((filename, label) for filename, (label, _) in SPLIT_EXAMPLES.items()))},
        {"train.csv": "id,label\n0,apple\n1,test", "valid.csv": "id,label\n0,test"},
    ],
    ids=["roboflow", "imagefolder_csv", "imagefolder_jsonl", "imagefolder_root", "kaggle"],
)
def test_directory_with_tables_produces_their_classes_and_splits(tmp_path, tables):
    write_files(tmp_path / "archive", dict.fromkeys(SPLIT_EXAMPLES, "") | tables)
    assert list_examples(tmp_path / "archive") == SPLIT_EXAMPLES
    assert data.open_source(tmp_path).classes == ("apple", "test")


def test_kaggle_directory_ignores_unlabelled_test_images(tmp_path):
    images = {f"{split}_images/{index}.jpg": "" for split in ("train", "test") for index in range(2)}
    tables = {
        "train.csv": "id,age,label\n0,5,a\n1,6,b",
        "test.csv": "id,age\n0,7\n1,8",
        "sample_submission.csv": "id,label\n0,a\n1,a",
    }
    write_files(tmp_path, images | tables)
    assert list_examples(tmp_path) == {"train_images/0.jpg": ("a", "train"), "train_images/1.jpg": ("b", "train")}


def test_jsonl_lists_are_multi_label(tmp_path):
    records = ("0.jpg", ["it's", "a, b"]), ("1.jpg", [])
    write_files(tmp_path, {"0.jpg": "", "1.jpg": "", "metadata.jsonl": format_jsonl(*records)})
    assert get_label_names(data.open_source(tmp_path)) == [{"it's", "a, b"}, set()]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"metadata.jsonl": '{"file_name": "0.jpg", "label": 0}\n{"file'}, "Line 2 .* not valid JSON"),
        ({"metadata.csv": "file_name,label\n9.jpg,a"}, "Line 2 .* not a file"),
        ({"first.csv": "image,label\n0.jpg,a", "second.csv": "image,label\n0.jpg,b"}, "several .* data.source"),
    ],
)
def test_invalid_table_directory_raises_descriptive_error(tmp_path, tables, message):
    write_files(tmp_path, {"0.jpg": ""} | tables)
    with pytest.raises(UserError, match=message):
        data.open_source(tmp_path)


CLASS_DIRECTORIES = dict.fromkeys(("cat/0.jpg", "cat/1.jpg", "dog/2.jpg", "dog/3.jpg"), "")


@pytest.mark.parametrize(
    "file_text",
    [
        "image,label\ncat/0.jpg,0\ncat/1.jpg,0\ndog/2.jpg,1",
        "path,label,confidence\ncat/0.jpg,dog,0.6\ncat/1.jpg,cat,0.9",
        "image,width,height\ncat/0.jpg,3,4\ncat/1.jpg,5,6",
        "index,name\n0,cat\n1,dog",
    ],
)
def test_class_directories_take_precedence_over_table_without_conflicting_labels(tmp_path, file_text):
    write_files(tmp_path, CLASS_DIRECTORIES | {"notes.csv": file_text})
    assert get_label_names(data.open_source(tmp_path)) == ["cat", "cat", "dog", "dog"]


def test_layout_resolves_a_conflict_between_directories_and_table(tmp_path):
    write_files(tmp_path, CLASS_DIRECTORIES | {"ages.csv": "id,label\n0,old\n1,young\n2,old\n3,young"})
    with pytest.raises(UserError, match=r"data\.layout=class_directories or data\.layout=table"):
        data.open_source(tmp_path)
    assert data.open_source(tmp_path, data.SourceOptions(layout="table")).classes == ("old", "young")
    assert data.open_source(tmp_path, data.SourceOptions(layout="class_directories")).classes == ("cat", "dog")
