"""The data sets have their published sizes, and their docstrings describe them."""

import re

import pandas as pd
import pytest

from gee_select import datasets

# Cluster column, rows and clusters, as the R packages' help pages give them.
PUBLISHED = {
    "load_amenorrhea": ("woman", 4604, 1151),
    "load_arthritis": ("patient", 906, 302),
    "load_contraception": ("district", 1934, 60),
    "load_dietox": ("pig", 861, 72),
    "load_epilepsy": ("subject", 236, 59),
    "load_ohio": ("id", 2148, 537),
    "load_orthodont": ("subject", 108, 27),
    "load_respiratory": ("patient", 444, 111),
    "load_toenail": ("patient", 1908, 294),
}
MISSING = {"load_amenorrhea": 988, "load_arthritis": 18}

pytestmark = pytest.mark.parametrize("name", datasets.__all__)


def test_size_is_the_published_one(name):
    cluster, n_rows, n_clusters = PUBLISHED[name]
    data = getattr(datasets, name)()
    assert (len(data), data[cluster].nunique()) == (n_rows, n_clusters)
    assert data.isna().to_numpy().sum() == MISSING.get(name, 0)


def test_docstring_explains_every_column_and_credits_the_source(name):
    load = getattr(datasets, name)
    assert re.findall(r"- ``(\w+)``:", load.__doc__) == list(load().columns)
    assert "Source:" in load.__doc__


def test_each_call_returns_its_own_frame(name):
    load = getattr(datasets, name)
    changed = load()
    original = changed.copy()
    changed.iloc[0] = changed.iloc[-1]
    pd.testing.assert_frame_equal(load(), original)
