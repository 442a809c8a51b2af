import json
from pathlib import Path

import jsonschema
import pytest

from hwbench import UsageError
from hwbench.results.file import journal_path, json_schema, read_report, write_report
from made_up import invoke

# Written by a real run. It stands for users' stored files, so it must never be edited.
SCHEMA_1 = Path(__file__).parent / "data" / "results-schema-1.json"
PUBLISHED = Path(__file__).parent.parent / "docs" / "results.schema.json"


def as_data(path):
    return json.loads(read_report(path).model_dump_json())


def test_a_schema_1_file_still_opens():
    report = read_report(SCHEMA_1)
    assert [result.status for result in report.results] == ["passed", "passed", "failed", "crashed"]
    timed, _, failed, _ = report.results
    assert (
        timed.timing.median_us
        == json.loads(SCHEMA_1.read_text())["results"][0]["timing"]["median_us"]
    )
    assert (failed.error_ratio, failed.diagnosis.error_map.cells[-1]) == (float("inf"), "00000999")
    assert invoke("compare", SCHEMA_1, SCHEMA_1)[0] == 0
    assert "2 passed, 1 failed, 1 crashed" in invoke("report", SCHEMA_1)[1]


def test_the_published_schema_is_current_and_true(tmp_path):
    schema = json.loads(PUBLISHED.read_text())
    assert schema == json_schema(), f"run: python -m hwbench.results.file > {PUBLISHED}"
    write_report(tmp_path / "again.json", read_report(SCHEMA_1))
    for path in (SCHEMA_1, tmp_path / "again.json"):
        jsonschema.validate(document := json.loads(path.read_text()), schema)
    document["results"][0]["status"] = "fine"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, schema)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_another_way_reads_the_same(tmp_path, encoding):
    document = {**json.loads(SCHEMA_1.read_text()), "a later field": 1}
    text = json.dumps(document, indent="\t", sort_keys=True, ensure_ascii=False)
    (tmp_path / "r.json").write_text(text, encoding=encoding, newline="\r\n")
    assert as_data(tmp_path / "r.json") == as_data(SCHEMA_1)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    whole = SCHEMA_1.read_bytes().rstrip()
    for length in range(1, len(whole), 7):
        (tmp_path / "cut.json").write_bytes(whole[:length])
        with pytest.raises(UsageError, match="truncated"):
            read_report(tmp_path / "cut.json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"schema": 1', '"schema": 2', "has schema 2, .* upgrade"),
        ('"passed"', '"failed", "status": "passed"', "an object has 'status' twice"),
        ('"schema": 1,', "", "schema: Field required"),
        ('"results"', '"others"', "results: Field required"),
        ('"passed"', '"fine"', "results.0.status: Input should be"),
        ('"passed"', '"failed"', "results.0: only a kernel that passed"),
        ('"median_us": ', '"median_us": -', "finite and positive"),
        ('"device": "cpu:0"', '"device": "cpu:7"', "devices has no 'cpu:7'"),
        ('"schema": 1,', '"schema": 1', r"r\.json:3: not JSON"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, old, new, message):
    (tmp_path / "r.json").write_text(SCHEMA_1.read_text().replace(old, new, 1))
    with pytest.raises(UsageError, match=message) as raised:
        read_report(tmp_path / "r.json")
    assert "\n" not in str(raised.value)


def test_an_older_file_does_not_stand_in_for_a_killed_run(tmp_path):
    write_report(file := tmp_path / "r.json", read_report(SCHEMA_1))
    journal_path(file).touch()
    for arguments in (["report", file], ["compare", SCHEMA_1, file]):
        with pytest.raises(UsageError, match=r"was killed.*--resume"):
            invoke(*arguments)


def test_a_file_that_cannot_be_written_gets_one_line(tmp_path):
    with pytest.raises(UsageError, match=r"cannot write .*No such file"):
        write_report(tmp_path / "gone" / "r.json", read_report(SCHEMA_1))


def test_what_is_no_result_file_at_all(tmp_path):
    for contents, message in [
        ("", "empty"),
        ("[1]", "not a result file"),
        ("[" * 10**5, "not JSON"),
    ]:
        (tmp_path / "r.json").write_text(contents)
        with pytest.raises(UsageError, match=message):
            read_report(tmp_path / "r.json")
    with (tmp_path / "r.json").open("wb") as file:
        file.truncate(1 << 30)
    for path, message in [
        ("r.json", "at most 512 MiB"),
        ("none", "No such file"),
        (".", "directory"),
    ]:
        with pytest.raises(UsageError, match=message):
            read_report(tmp_path / path)
