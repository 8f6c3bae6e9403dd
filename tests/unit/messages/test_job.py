"""Requests as people really type them."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.messages import units
from broker.messages.job import Array, Job


@pytest.mark.parametrize("text", ["8G", "8g", "8GB", "8GiB", "8 gib", "8192M", " 8192mb "])
def test_each_spelling_of_a_size_is_understood(text):
    assert units.parse_size(text) == 8 * 1024**3


@pytest.mark.parametrize(
    "text", ["1:30:00", "0-01:30:00", "1h30m", "1H 30M", "90min", "1.5h", "PT1H30M", "pt90m"]
)
def test_each_spelling_of_a_time_is_understood(text):
    assert units.parse_duration(text) == 5400


@pytest.mark.parametrize("text", ["10", "10:00", "", "P", "-1h", "0s", "1:61:00", "9999d", "P1M"])
def test_times_that_are_ambiguous_or_absurd_are_refused(text):
    with pytest.raises(ValueError, match="must be"):
        units.parse_duration(text)


@given(st.integers(1, units.MAX_SIZE), st.integers(1, units.MAX_DURATION))
def test_canonical_forms_read_back(size, seconds):
    assert units.parse_size(units.format_size(size)) == size
    assert units.parse_duration(units.format_duration(seconds)) == seconds


def test_a_digest_ignores_spelling_order_and_defaults_and_is_fixed_for_good():
    clean = {"script": "#!/bin/sh\ntrue\n", "env": {"A": "1", "B": "2"}}
    typed = {
        "env": {"B": "2", "A": "1"},
        "script": "\ufeff\r\n#!/bin/sh\r\ntrue\r\n",
        "resources": {},
        "args": [],
    }

    # Stores keep digests, so a change here would turn a repeat into a conflict.
    assert {msgspec.convert(job, Job).digest() for job in (clean, typed)} == {
        "2f7c211717f52389676102e7ff11ad663f95d2f0dfc062dd3e1dc2e5a7c8c062"
    }


def test_evenly_spaced_indexes_are_the_same_job_as_the_range_that_the_first_release_took():
    arrays = ({"start": 4, "end": 12, "step": 4}, {"indexes": [12, 4, 8, 4]})
    digests = {
        msgspec.convert({"script": "true", "array": {**a, "max_running": 2}}, Job).digest() for a in arrays
    }
    assert digests == {"244faef4de2351bc287eb729113be341d6d4cdb4c88f8a3a039baca0fc5e4c6c"}
    assert Job(script="true", array=Array(indexes=[4, 8, 13], max_running=2)).digest() not in digests
