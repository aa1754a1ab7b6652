import numpy as np
from numpy.testing import assert_allclose

import tabular as tb


def test_softmax_by_hand():
    q = np.array([[0, 2 * np.log(3), -np.inf]])
    assert_allclose(tb.softmax(q, 2), [[0.25, 0.75, 0]])
    assert_allclose(tb.softmax(q + 1e4, 2), [[0.25, 0.75, 0]])
    assert_allclose(tb.softmax([1, 1, 0], 0), [0.5, 0.5, 0])
