"""The names of the attribution methods, and of the controls that a student may get in their place."""

# The methods of each group come from one pass through the teacher.
ONE_PASS = ("saliency", "input_x_gradient", "layer_gradient_x_activation")
FORWARD_ONLY = ("attention", "value_zeroing")
METHODS = (*ONE_PASS, "integrated_gradients", "gradient_shap", "deeplift", *FORWARD_ONLY)
REDUCTIONS = ("mean", "l2")

BASELINE = "none"
DRAWN = ("diagonal", "random")  # the controls that need no store
GENERATED = "generated"
CONTROLS = (*DRAWN, GENERATED)


def uses_reference(method: str) -> str:
    """What a method's maps take from the references: `no`, their `length`, or `yes`, their words."""
    if method in (BASELINE, GENERATED):
        return "no"
    return "length" if method in DRAWN else "yes"
