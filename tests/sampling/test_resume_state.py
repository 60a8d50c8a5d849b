"""The resume state against what users and torchdata's loader expect of it."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from dask_torch_data._sampling.resume import ResumeState

epochs, places = st.integers(0, 3), st.integers(0, 99)


class ResumeStates(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.state = ResumeState()
        self.epoch, self.waiting = 0, {}  # the loaded place, by its epoch
        self.just_set = self.ever_set = False

    def is_past(self, epoch, finished, by_loader):
        """Whether the user has gone on from the state's epoch, which loading must not undo."""
        chose_a_later_one = self.just_set and self.epoch > epoch
        return (finished and self.epoch == epoch + 1) or (
            chose_a_later_one and (finished or by_loader)
        )

    def load(self, place, epoch, finished, by_loader):
        self.state.load(place, epoch, finished)
        if self.is_past(epoch, finished, by_loader):
            self.waiting = {}
        else:
            self.epoch, self.waiting = epoch, {epoch: place}

    @rule(epoch=epochs)
    def set_epoch(self, epoch):
        self.state.set_epoch(epoch)
        self.epoch, self.just_set, self.ever_set = epoch, True, True

    @rule(place=places, epoch=epochs, finished=st.booleans())
    def load_by_hand(self, place, epoch, finished):
        self.load(place, epoch, finished, by_loader=False)

    @rule(calls_of_iter=st.integers(1, 3))
    def iterate(self, calls_of_iter):
        for _ in range(calls_of_iter):
            self.state.open()
        assert self.state.begin() == self.waiting.get(self.epoch)
        self.waiting, self.just_set = {}, False

    @rule(place=places, epoch=epochs)
    def resume_a_stateful_loader(self, place, epoch):
        self.state.open()
        self.load(place, epoch, finished=False, by_loader=True)
        self.iterate(1)

    @rule(place=places, epoch=epochs, has_workers=st.booleans())
    def resume_a_stateful_loader_that_had_ended(self, place, epoch, has_workers):
        """It opens a second iterator, which is the next epoch unless the user numbers them."""
        self.state.open()
        self.load(place, epoch, finished=True, by_loader=True)
        self.state.open()
        if has_workers:  # for which it draws indices at once
            assert self.state.begin() == self.waiting.get(self.epoch)
        if not self.ever_set:
            self.waiting = {}
        self.iterate(1)

    @invariant()
    def asking_uses_nothing_up(self):
        place = self.waiting.get(self.epoch)
        assert (self.state.epoch, self.state.place) == (self.epoch, place)
        assert self.state.epoch_is_chosen == (self.just_set or place is not None)


TestResumeStates = ResumeStates.TestCase
TestResumeStates.settings = settings(max_examples=100, stateful_step_count=15)
