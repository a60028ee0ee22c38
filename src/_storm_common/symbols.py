"""Match gene symbols in any letter case, and between mouse and human."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Int

# Orthologs whose symbols differ by more than letter case, and former symbols of TFs. These lists
# are model-labelled. They cover common TFs and markers; `read_targets` takes a complete table.
_ZINC_FINGERS = (
    "24 143 148 160 184 189 202 217 219 236 239 260 263 266 277 281 287 292 296 316 322 335 "
    "354C 362 382 383 384 395 398 410 423 444 451 503 512B 513 521 592 639 652 653 667 692 711 "
    "740 746 750 804A"
)
_HUMAN_SYMBOLS = (
    {f"ZFP{number}": f"ZNF{number}" for number in _ZINC_FINGERS.split()}
    | {
        f"TRP{name}": f"TP{name}"
        for name in ["53", "63", "73", "53BP1", "53BP2", "53I11", "53INP1", "53INP2"]
    }
    | {f"CAR{number}": f"CA{number}" for number in (1, 2, 3, 4, 6, 7, 8, 9, 12, 13, 14)}
    | {f"TCFAP2{letter}": f"TFAP2{letter}" for letter in "ABCDE"}
    | {"T": "TBXT", "SFPI1": "SPI1", "TCFCP2L1": "TFCP2L1", "TCFEB": "TFEB", "TCFE3": "TFE3"}
    | {"ARNTL": "BMAL1", "ARNTL2": "BMAL2", "MKL1": "MRTFA", "MKL2": "MRTFB", "WHSC1": "NSD2"}
    | {"INS1": "INS", "INS2": "INS", "HBB-BS": "HBB", "HBB-BT": "HBB", "HBA-A1": "HBA1"}
    | {"HBA-A2": "HBA2", "LYZ2": "LYZ", "SCD1": "SCD"}
)


def normalize_symbols(symbols: Iterable[object]) -> np.ndarray:
    """Convert gene symbols to keys that are equal for the same gene, in mouse or in human."""
    upper_case = (str(symbol).upper() for symbol in symbols)
    return np.array([_HUMAN_SYMBOLS.get(symbol, symbol) for symbol in upper_case], dtype=str)


def find_symbol_indices(
    symbols: Iterable[object], gene_names: Iterable[object]
) -> Int[np.ndarray, " symbols"]:
    """Find the first of `gene_names` that matches each symbol, or -1."""
    keys, first_index = np.unique(normalize_symbols(gene_names), return_index=True)
    return np.append(first_index, -1)[pd.Index(keys).get_indexer(normalize_symbols(symbols))]
