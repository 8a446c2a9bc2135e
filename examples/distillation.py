"""Knowledge distillation (Hinton et al. 2015), from a teacher that sees the student's very crops."""

from torch.nn import functional


class Distillation:
    def __init__(self, counts, teacher, share=0.5, temperature=2.0):
        self.teacher = teacher
        self.share = share
        self.temperature = temperature

    def loss(self, scores, targets, features, epoch, images):
        ours, theirs = (
            (each / self.temperature).log_softmax(dim=1) for each in (scores, self.teacher(images))
        )
        divergence = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
        plain = functional.cross_entropy(scores, targets)
        loss = (1 - self.share) * plain + self.share * self.temperature**2 * divergence
        return {"loss": loss, "divergence": divergence}
