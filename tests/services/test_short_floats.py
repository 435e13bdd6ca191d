import json

import msgspec
import numpy as np

from octavo.services.serving.pooling.rows import short_floats


def test_every_float32_reads_back_as_itself():
    values = np.random.default_rng(0).integers(0, 2**32, 200_000, np.uint32).view(np.float32)
    edges = np.array([0.0, -0.0, 1.0, 1e-45, 3.4028235e38, 0.1, 1e-5], np.float32)
    values = np.concatenate([values[np.isfinite(values)], edges])
    read = np.array(json.loads(msgspec.json.encode(short_floats(values))), np.float32)
    assert read.tobytes() == values.tobytes()


def test_the_digits_are_as_few_as_numpy_prints():
    generator = np.random.default_rng(0)
    values = (generator.uniform(1, 10, 50_000) * 10.0 ** generator.integers(-13, 5, 50_000)).astype(np.float32)
    assert [len(repr(one)) for one in short_floats(values)] == [len(repr(float(str(one)))) for one in values]
