"""Scikit-learn's `n_jobs=-1` over a whole cluster. Needs scikit-learn here and on the nodes.

clusterctl up && python examples/grid_search.py
"""

import joblib
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import clusterctl.joblib  # noqa: F401 (it registers the backend)

search = GridSearchCV(SVC(), {"C": [0.01, 1, 100], "gamma": [0.001, 0.1, 10]}, n_jobs=-1)
with joblib.parallel_config(backend="clusterctl"):
    search.fit(*load_iris(return_X_y=True))
print(f"best {search.best_params_} scores {search.best_score_:.2f}")
