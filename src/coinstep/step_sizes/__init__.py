"""How far each tensor goes along its direction: a first guess, and a rule that corrects it."""

from .bettor import Bettor, StepSizeRule
from .decay import LearnedDecay
from .first_guess import FirstGuess

__all__ = ["Bettor", "FirstGuess", "LearnedDecay", "StepSizeRule"]
