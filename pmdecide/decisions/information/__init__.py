"""The value of information: EVPI, EVPPI and EVSI, by regression on the draws."""

from pmdecide.decisions.information.value import ValueOfInformation, value_of_information

__all__ = ["ValueOfInformation", "value_of_information"]
