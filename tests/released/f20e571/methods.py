import torch
from torch import nn
from torch.nn.functional import cross_entropy


def flip(frames):
    return frames * torch.randn(len(frames), 1, 1, device=frames.device).sign()


class CenterLoss(nn.Module):
    def __init__(self, num_classes, embedding_size, weight=0.01):
        super().__init__()
        self.centers, self.weight = nn.Parameter(torch.zeros(num_classes, embedding_size)), weight

    def forward(self, model, frames, labels):
        distance = (model.embed(frames) - self.centers[labels]).square().sum(dim=1).mean()
        return cross_entropy(model(frames), labels) + self.weight * distance
