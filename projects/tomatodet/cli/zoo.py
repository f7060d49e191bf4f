"""`tomatodet zoo`"""


def command() -> None:
    """List the models that run by name."""
    from tomatodet.checkpoint.zoo import describe_models

    print(describe_models())
