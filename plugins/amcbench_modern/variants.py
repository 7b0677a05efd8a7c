"""Several models have one published variant for 128 samples and another for 1,024."""


def is_long_frame(length: int) -> bool:
    return length >= 512
