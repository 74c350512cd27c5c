"""Knowledge distillation (Hinton, Vinyals and Dean, 2015): learn from the labels, and from a finished run."""

from torch import nn, no_grad
from torch.nn.functional import kl_div

import mnistlab


class Distil(nn.Module):
    def __init__(self, teacher, temperature=4.0, share=0.7):
        super().__init__()
        self.teacher = mnistlab.load_model(str(teacher)).requires_grad_(False)
        self.temperature, self.share = temperature, share

    def forward(self, model, batch, number):
        scores = model(batch.images)
        with no_grad():
            taught = self.teacher.eval()(batch.images)
        ours, theirs = ((each / self.temperature).log_softmax(1) for each in (scores, taught))
        gap = kl_div(ours, theirs, reduction="batchmean", log_target=True)
        loss = (1 - self.share) * batch.loss(scores) + self.share * self.temperature**2 * gap
        return loss, {"gap": gap, "agreement": (scores.argmax(1) == taught.argmax(1)).float().mean()}
