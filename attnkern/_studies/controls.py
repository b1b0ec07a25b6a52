"""What a student's method is called when it is no attribution method. The sweep and its report share these names."""

BASELINE = "none"
DRAWN = ("diagonal", "random")  # the controls that need no store
GENERATED = "generated"
CONTROLS = (*DRAWN, GENERATED)


def uses_reference(method: str) -> str:
    """What a method's maps take from the references: `no`, their `length`, or `yes`, their words."""
    if method in (BASELINE, GENERATED):
        return "no"
    return "length" if method in DRAWN else "yes"
