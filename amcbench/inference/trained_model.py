"""The modules that `api.build` and `api.load` return."""

from torch import Tensor

from amcbench.inference.load import LoadedRun
from amcbench.models.pipeline import Pipeline
from amcbench.training.classifier import Classifier


class PipelineClassifier(Classifier):
    """Maps raw frames, [batch, 2, samples], to logits."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        # The attribute names match `Pipeline`'s, so that --init accepts a saved `state_dict`.
        self.preprocessors = pipeline.preprocessors
        self.standardise = pipeline.standardise
        self.network = pipeline.network

    def forward(self, frames: Tensor) -> Tensor:
        return self.network(self.standardise(self.preprocessors(frames)))


class TrainedModel(PipelineClassifier):
    """A trained model, as `api.load` returns it to users and plugins.

    `forward` applies `scaling` to its input, as in training. `classes` names the logits, and
    dividing them by `temperature` calibrates them. `record` is the training run's, and `spectra`
    holds the mean spectrum of each class's training frames.
    """

    def __init__(self, loaded_run: LoadedRun) -> None:
        super().__init__(loaded_run.pipeline)
        metadata = loaded_run.metadata.model_metadata
        self.classes, self.frame_length = metadata.classes, metadata.frame_length
        self.scaling, self.temperature = metadata.scaling, metadata.temperature
        self.record, self.spectra = loaded_run.record, loaded_run.metadata.class_spectra
        self.eval()

    def forward(self, frames: Tensor) -> Tensor:
        return super().forward(self.scaling.apply(frames))
