"""The t-SNE plot of a model's embeddings, and the quality of their clusters."""

from typing import Any

import numpy as np

from kd_jax import zoo
from kd_jax.data import Dataset
from kd_jax.report.plots import create_figure_spec
from kd_jax.training import Stages

_MAX_TSNE_CLASSES, _MAX_TSNE_IMAGES, _MAX_CLUSTERED_IMAGES = 10, 300, 2000


def _project_embeddings(model: zoo.Model, dataset: Dataset) -> dict[str, np.ndarray]:
    from sklearn.cluster import KMeans
    from sklearn.manifold import TSNE
    from sklearn.metrics import normalized_mutual_info_score
    from sklearn.preprocessing import normalize

    embeddings = normalize(zoo.embeddings_of(model, dataset.images))
    classes = np.unique(dataset.labels)
    cluster_count = min(len(classes), len(np.unique(embeddings, axis=0)))
    cluster_labels = KMeans(cluster_count, n_init=1, random_state=0).fit_predict(embeddings)
    plotted_indices = np.flatnonzero(np.isin(dataset.labels, classes[:_MAX_TSNE_CLASSES]))[:_MAX_TSNE_IMAGES]
    tsne = TSNE(perplexity=min(20, len(plotted_indices) / 3), max_iter=400, init="random", random_state=0)
    nmi = normalized_mutual_info_score(dataset.labels, cluster_labels)
    return {
        "points": tsne.fit_transform(embeddings[plotted_indices]),
        "labels": dataset.labels[plotted_indices],
        "nmi": np.float32(nmi),
    }


def create_embedding_plot(
    models: dict[str, zoo.Model], test: Dataset, stages: Stages
) -> tuple[dict[str, Any], dict[str, float]]:
    """Returns a t-SNE plot of each model's test embeddings, and the NMI of each model's k-means clusters.

    Args:
        models: Maps each panel title to a model.
        test: The single-label test split, of which a fixed sample is embedded.
        stages: The cache of the projections.
    """
    sampled_dataset = test.take(np.random.default_rng(0).permutation(len(test))[:_MAX_CLUSTERED_IMAGES])
    projections = {
        model_name: stages.compute(f"t-SNE {model_name}", _project_embeddings, model, sampled_dataset)
        for model_name, model in models.items()
    }
    panels = [
        {
            "title": f"{model_name}: NMI {projection['nmi']:.2f}",
            "points": projection["points"],
            "labels": [test.classes[label] for label in projection["labels"]],
        }
        for model_name, projection in projections.items()
    ]
    nmi_by_model = {model_name: float(projection["nmi"]) for model_name, projection in projections.items()}
    return create_figure_spec("scatter", "The student's embedding of test images (t-SNE)", panels=panels), nmi_by_model
