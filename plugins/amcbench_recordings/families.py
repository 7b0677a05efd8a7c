"""The modulation family of a class, inferred from the class name."""

import re

# (name pattern, family, equivalent classes of the `field` dataset)
_MODULATION_PATTERNS = (
    (r"OOK|\d*ASK\d*", "ook", ("OOK", "ASK")),
    (r"4(CP|G)?FSK|(CP|G)?FSK4|C4FM", "fsk", ("4FSK",)),
    (r"\d*(CP|G|M)?[FM]SK\d*", "fsk", ("2FSK", "GMSK", "4FSK", "MFSK")),
    (r"D?BPSK|2PSK", "psk", ("BPSK",)),
    (r"OQPSK", "psk", ("OQPSK",)),
    (r"(PI4)?D?QPSK|4PSK", "psk", ("QPSK",)),
    (r"\d+PSK|PSK\d+", "psk", ("8PSK",)),
    (r"PSK", "psk", ("BPSK", "QPSK", "OQPSK", "8PSK")),
    (r"\d*PAM\d*", "qam", ("PAM",)),
    (r"\d*(QAM|APSK)\d*", "qam", ("QAM",)),
    (r"(AM)?(SSB|USB|LSB)(WC|SC)?(AM)?", "am", ("SSB",)),
    (r"AM|(AM)?DSB(WC|SC)?(AM)?", "am", ("AM",)),
    (r"([WN]B?)?FM|BFM", "fm", ("FM",)),
    (r"OFDM\d*", "ofdm", ("OFDM",)),
    (r"CHIRP|LFM|LORA", "chirp", ("chirp",)),
    (r"CARRIER|TONE", "carrier", ("carrier",)),
)


def _match_modulation(name: str) -> tuple[str | None, tuple[str, ...]]:
    normalized_name = re.sub(r"[-_/ ]", "", name.upper())
    matches = (
        (family, field_classes)
        for pattern, family, field_classes in _MODULATION_PATTERNS
        if re.fullmatch(pattern, normalized_name)
    )
    return next(matches, (None, ()))


def get_family(name: str) -> str | None:
    return _match_modulation(name)[0]


def get_field_classes(name: str) -> tuple[str, ...]:
    return _match_modulation(name)[1]
