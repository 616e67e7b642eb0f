import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import dlfm_jax as dlfm
from dlfm_jax import DLFMClassifier, DlfmError

from small import LOG

FEATURES = LOG.select("user", "site", "ad").to_pandas()
LABELS = LOG["label"].to_numpy()
WEIGHT_EQUIVALENCE_FAILURE = "In online training, a row of weight 2 is one update, and a repeated row is two."


@pytest.mark.slow
@parametrize_with_checks(
    [DLFMClassifier()],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": WEIGHT_EQUIVALENCE_FAILURE for kind in ("dense", "sparse")
    },
)
def test_classifier_passes_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_classifier_matches_train_and_predict_for_frames_arrays_and_string_labels():
    expected = dlfm.predict(dlfm.train({"data.ad": "ad", "search.budget": 0.5}, LOG).model, LOG)
    string_labels = np.array(["no", "yes"])[LABELS]
    cases = [(FEATURES, "ad"), (FEATURES.to_numpy(), [-1]), (LOG.select("user", "site", label="ad"), ["label"])]
    for features, ad_fields in cases:
        classifier = DLFMClassifier(ad_fields=ad_fields, budget=0.5, shuffle=False).fit(features, string_labels)
        np.testing.assert_array_equal(classifier.predict_proba(features)[:, 1], expected)
        np.testing.assert_array_equal(classifier.predict(features) == "yes", expected > 0.5)
    unpickled = pickle.loads(pickle.dumps(classifier))
    np.testing.assert_array_equal(unpickled.predict_proba(features)[:, 1], expected)
    assert not hasattr(clone(classifier), "model_")


@pytest.mark.slow
def test_classifier_works_in_pipeline_grid_search_and_cross_validation():
    pipeline = make_pipeline(FunctionTransformer(), DLFMClassifier())
    search = GridSearchCV(
        pipeline, {"dlfmclassifier__learning_rate": [0.001, 0.2]}, scoring="neg_log_loss", cv=2, refit=False
    )
    assert search.fit(FEATURES, LABELS).best_params_ == {"dlfmclassifier__learning_rate": 0.2}
    sparse_pipeline = make_pipeline(OneHotEncoder(), DLFMClassifier())
    assert cross_val_score(sparse_pipeline, FEATURES, LABELS, scoring="roc_auc", cv=2).min() > 0.65


@pytest.mark.slow
def test_partial_fit_continues_training_and_fit_restarts_it():
    features = FEATURES[:3000]
    labels = LABELS[:3000]
    classifier = DLFMClassifier(strategy="none", shuffle=False).partial_fit(features, labels, [0, 1])
    first_loss = classifier.summary_["progressive"]["logloss"]
    classifier.partial_fit(features, labels, sample_weight=np.ones(3000))
    classifier.partial_fit(features, labels)
    assert classifier.summary_["progressive"]["logloss"] < first_loss - 0.03
    classifier.fit(features, labels)
    assert classifier.summary_["progressive"]["logloss"] == pytest.approx(first_loss, abs=1e-6)
    with pytest.raises(DlfmError, match=r"y has the classes \[0 2\]; expected only \[0 1\]"):
        classifier.partial_fit(FEATURES[:2], [0, 2])
    with pytest.raises(DlfmError, match=r"classes is \[0 2\]; expected \[0 1\]"):
        classifier.partial_fit(FEATURES[:2], [0, 2], classes=[0, 2])


@pytest.mark.parametrize(("categorical", "expected_treatment"), [(None, "numeric"), ("site", "categories")])
def test_fractional_columns_are_numeric_unless_declared_categorical(categorical, expected_treatment):
    features = FEATURES.assign(site=FEATURES["site"] / 4, user=FEATURES["user"] * 1.0)
    user_field, site_field, _ = DLFMClassifier("lr", categorical=categorical).fit(features, LABELS).model_.fields
    assert user_field.treatment == "40 categories"
    assert expected_treatment in site_field.treatment
