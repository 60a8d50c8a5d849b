import numpy as np
from scipy import stats


def assert_even(counts, expected=None):
    """Fail on counts that chance would give less than once in 10,000 times. All are seeded."""
    counts = np.ravel(counts)
    expected = np.ones(len(counts)) if expected is None else np.ravel(expected)
    expected = expected * counts.sum() / expected.sum()
    assert expected.min() >= 5, "too few draws to tell"
    assert stats.chisquare(counts, expected).pvalue > 1e-4


def pair_counts(first, second, size, bins):
    """Count pairs of values below ``size`` on a coarse grid, and give each cell's area."""
    widths = np.bincount(np.arange(size) * bins // size)
    cells = np.ravel(first) * bins // size * bins + np.ravel(second) * bins // size
    return np.bincount(cells, minlength=bins**2), np.outer(widths, widths)
