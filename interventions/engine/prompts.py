"""The speller's earlier home."""

from lenstap.instrument.text.speller import Speller as Speller
