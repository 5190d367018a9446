"""Which way a metric improves, by the spec or by the end of its name."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Literal

from tflaunch.spec.report import Tolerance

Direction = Literal["higher", "lower", "ignore"]
KNOWN: dict[Direction, str] = {
    "lower": "loss error err mae mse rmse mape msle crossentropy hinge divergence kld kl poisson logcosh log_cosh "
    "huber nll perplexity wer cer false_positives false_negatives fp fn",
    "higher": "accuracy acc auc auroc auprc prc precision recall f1 fbeta iou io_u miou dice r2 cosine_similarity "
    "sensitivity specificity correlation psnr ssim bleu true_positives true_negatives tp tn",
    "ignore": "lr learning_rate",
}
# Words after the one that decides, as in f1_score, top_5_accuracy_1 and precision_at_10.
TAIL = r"(_(score|metric|rate|coef|coefficient|at|k|\d+))*"


def direction_of(metric: str, tolerance: Tolerance) -> Direction | None:
    """None if it cannot be told."""
    given: dict[Direction, tuple[str, ...]] = {
        "ignore": tolerance.ignore,
        "higher": tolerance.higher_is_better,
        "lower": tolerance.lower_is_better,
    }
    for direction, patterns in given.items():
        names = (metric, metric.removeprefix("val_"))
        if any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns):
            return direction
    name = re.sub(r"\W+", "_", metric.lower())
    for direction, words in KNOWN.items():
        if re.search(rf"(^|_)({'|'.join(words.split())}){TAIL}$", name):
            # A negative log-likelihood is lower for the better, but neg_mean_squared_error is not.
            return None if re.search(r"(^|_)(neg|negative|inverse|minus)_", name) else direction
    return None
