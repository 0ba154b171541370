import numpy as np
import pytest

from modelyard.preprocessors.audio.log_mel import LogMel
from tests.speech.sounds import RATE, babble, silence, speech


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("count", [0, 1, 399, 16_001, 479_700, 479_999, 480_000])
def test_features_are_transformers(bins, count):
    from transformers import WhisperFeatureExtractor

    samples = np.concatenate([speech(), silence(2), babble(21)])[-count:][:count]
    [expected] = WhisperFeatureExtractor(feature_size=bins)([samples], sampling_rate=RATE).input_features
    features = LogMel(feature_size=bins)(samples)
    assert (features.shape, features.dtype) == ((bins, 3000), np.float32)
    np.testing.assert_allclose(features, expected, atol=2e-4)
