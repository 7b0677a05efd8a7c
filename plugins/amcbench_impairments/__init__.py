"""Receiver impairments, each with the levels that `evaluate --impair` sweeps."""

from amcbench import Impairment, Preprocessor, hookimpl
from amcbench_impairments.impairments import (
    CarrierOffset,
    DcOffset,
    Gain,
    Interferer,
    IqImbalance,
    PhaseRotation,
    SampleRateError,
)


@hookimpl
def amcbench_preprocessors() -> list[Preprocessor]:
    return [
        Preprocessor(
            "carrier_offset",
            CarrierOffset,
            "A carrier offset, as a share of the sample rate.",
            {"percent": 0.1},
            impairment=Impairment("percent", (0.05, 0.1, 0.25, 0.5), "% of the sample rate"),
            version="1",
        ),
        Preprocessor(
            "phase_rotation",
            PhaseRotation,
            "A constant turn of the carrier's phase.",
            {"degrees": 45.0},
            impairment=Impairment("degrees", (20.0, 45.0, 90.0, 180.0), "degrees"),
            version="1",
        ),
        Preprocessor(
            "gain",
            Gain,
            "Frames at another level than those of training.",
            {"db": 3.0},
            # The scaling in `predict` and `export` cancels gain, so the mean excludes it.
            impairment=Impairment(
                "db", (-10.0, -3.0, 3.0, 10.0), "dB", rescale=False, averaged=False
            ),
            version="1",
        ),
        Preprocessor(
            "sample_rate_error",
            SampleRateError,
            "More or fewer samples a symbol.",
            {"percent": 2.0},
            impairment=Impairment("percent", (-10.0, -2.0, 2.0, 10.0), "%"),
            version="1",
        ),
        Preprocessor(
            "iq_imbalance",
            IqImbalance,
            "I and Q with unequal gains, and out of quadrature.",
            {"db": 1.0, "degrees_per_db": 5.0},
            impairment=Impairment("db", (0.5, 1.0, 2.0, 4.0), "dB"),
            version="1",
        ),
        Preprocessor(
            "dc_offset",
            DcOffset,
            "A constant of random phase.",
            {"db": -10.0, "seed": 0},
            impairment=Impairment("db", (-20.0, -10.0, -5.0, 0.0), "dB relative to the frame"),
            version="1",
        ),
        Preprocessor(
            "interferer",
            Interferer,
            "QPSK in the adjacent channel.",
            {"db": -10.0, "spacing": 0.2, "seed": 0},
            impairment=Impairment("db", (-20.0, -10.0, -5.0, 0.0), "dB relative to the frame"),
            version="1",
        ),
    ]
