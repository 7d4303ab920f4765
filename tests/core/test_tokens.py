"""A page token names one place in one reading of one run, and nothing else passes for it."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from asyncflow.history.pages import Tokens

repeatable = settings(derandomize=True, database=None, deadline=None)
readings = st.builds(Tokens, st.text(min_size=1), st.integers(0))
places = st.integers(1, 2**63 - 1)


def refuses(tokens, token, head):
    with pytest.raises(ValueError, match="is not a page token"):
        tokens.place(token, head)


@repeatable
@given(readings, places, st.integers(0, 1000))
def test_a_token_gives_its_place_back_unless_that_is_past_the_head(tokens, seq, appended):
    assert tokens.place(tokens.at(seq), seq + appended) == seq
    assert (tokens.place(None, seq), tokens.at(0)) == (seq, None)
    refuses(tokens, tokens.at(seq), seq - 1)


@repeatable
@given(readings, readings, places)
def test_a_token_of_another_run_or_reading_is_refused(ours, other, seq):
    for theirs in {Tokens(ours.run_id, other.incarnation), Tokens(other.run_id, ours.incarnation)} - {ours}:
        refuses(ours, theirs.at(seq), seq)


@repeatable
@given(readings, places, st.integers(0, 40), st.integers(0, 3), st.text(max_size=3))
def test_an_altered_token_is_refused(tokens, seq, index, cut, inserted):
    token = tokens.at(seq)
    assume((altered := token[:index] + inserted + token[index + cut :]) != token)
    refuses(tokens, altered, 2**63)


@repeatable
@given(readings, st.text() | st.binary() | st.integers() | st.text("0123456789.", min_size=15))
def test_anything_else_is_refused(tokens, junk):
    refuses(tokens, junk, 2**63)
