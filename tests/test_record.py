"""A check is shortened only if it has passed in full with the very same code."""

from dataclasses import replace

import pytest

from record import Record, digest
from support import write

BUILDS = ["first", "second", "third"]


@pytest.fixture
def own_record(tmp_path):
    test_file, file = write(tmp_path / "test.py", "assert a"), write(tmp_path / "kept.json", "{}")
    return Record(test_file, tmp_path / "lock", writes=True, always_in_full=False, file=file)


def built(record, content="source"):
    with record.builds("check", BUILDS, content) as chosen:
        return chosen


def test_one_build_is_made_until_the_source_or_the_test_changes(own_record):
    assert built(own_record) == BUILDS
    assert len(built(own_record)) == 1
    assert built(replace(own_record, always_in_full=True)) == BUILDS
    assert built(own_record, "edited") == BUILDS
    write(own_record.test_file, "assert a and b")
    assert built(own_record, "edited") == BUILDS


def test_only_a_pass_is_recorded_and_only_on_request(own_record):
    with pytest.raises(AssertionError), own_record.builds("check", BUILDS, "source") as chosen:
        assert not chosen
    assert built(replace(own_record, writes=False)) == BUILDS
    assert built(own_record) == BUILDS


def test_a_digest_follows_the_code_and_not_its_comments_or_layout(tmp_path):
    def of(source):
        return digest([write(tmp_path / "op.py", source)])

    plain = of("def f(x):\n    return g(x, 'a') * 2")
    assert plain == of('"""Op."""\ndef f(x):\n  "Why."\n  return g(\n x, "a",  # how\n) * (2)')
    assert plain != of("def f(x):\n    return g(x, 'a') * 3")
    assert plain != of("def f(x):\n    return g(x, 'b') * 2")
