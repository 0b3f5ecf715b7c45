"""A file without a column is prose, or is refused as a table."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from attention_jax._lab.data.reading import read_plain, read_rows
from attention_jax.data import DataConfig
from attention_jax.errors import InputError

RECORDS = [{"id": 1, "text": "Yes, it is."}, {"id": 2, "text": "No."}]
TABLES = {
    "JSON Lines": "\n".join(map(json.dumps, RECORDS)),
    "JSON array": json.dumps(RECORDS, indent=1),
    "CSV": 'id,text\n1,"Yes, it is."\n2,No.\n',
    "CSV with a title": "Answers;\n\nid;text\n1;Yes, it is.\n;\n2;No.\n;\n",
    "TSV": "id\ttext\n1\tYes, it is.\n2\tNo.\n",
}
PROSE = [
    "Yes, it is\nNo, it is not\nWell, maybe\n",
    "1,000 men came\n2,000 men left\n",
    "red , white\nblue , green\n",
    "{braces} begin this line\n{and} this one\n",
    '{"a": 1} is an object\n',
    '[{"a": 1}] is a list of them\n',
    '{"a": 1}\nis an object, and\nthis is not\n',
    "\tAn indented line\n\tand another\n",
    "One\ttab\nin all\nof this\n",
    "func main() {\n\tf(a,b)\n\tg(c,d)\n}\n",
]


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("kind", [*TABLES, "Parquet"])
def test_a_table_needs_its_column_whatever_its_name(tmp_path, kind, name):
    path = tmp_path / name
    if kind == "Parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path)
    else:
        path.write_text(TABLES[kind])
    with pytest.raises(InputError, match=r"is a table; .*--source.*It has 'id', 'text'"):
        read_rows(path, None, DataConfig())
    assert read_rows(path, "text", DataConfig()) == ["Yes, it is.", "No."]


@pytest.mark.parametrize("text", PROSE)
def test_prose_may_have_commas_braces_and_tabs(tmp_path, text):
    (tmp_path / "a").write_text(text)
    assert read_plain(tmp_path / "a", DataConfig()) == text


def test_what_looks_like_a_table_can_be_called_text(tmp_path):
    (tmp_path / "a.txt").write_text(TABLES["JSON Lines"])
    assert read_plain(tmp_path / "a.txt", DataConfig(quotes="text")) == TABLES["JSON Lines"]
