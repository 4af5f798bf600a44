"""A check of your own: `rig watch --check examples/gradient_check.py train.py`."""

import rig


class LargeGradients(rig.Check):
    limit = 100.0
    codes = (
        rig.Code(
            "limits.large-gradient",
            "error",
            cause="An optimizer got a gradient with a very large entry.",
            remedy="Clip the gradient of NAME, or scale the loss down.",
        ),
    )

    def see(self, step: rig.StepView):
        for update in step.updates:
            if update.gradient is not None:
                yield self.compared()
                if update.gradient.max_abs > self.limit:
                    message = f"The gradient of {update.name} has an entry of size {update.gradient.max_abs:.3g}."
                    yield self.finding("limits.large-gradient", message, tensor=update.name, ranks=[update.rank])
