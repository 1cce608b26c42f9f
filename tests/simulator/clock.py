import heapq
import itertools


class Clock:
    """Time, and links on which messages keep their order but overtake those of other links."""

    def __init__(self, random):
        self.now = 0.0
        self._random = random
        self._agenda = []
        self._order = itertools.count()
        self._last_arrival = {}

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action, arguments))

    def carry(self, link, action, *arguments):
        slow = self._random.random() < 0.03
        delay = self._random.uniform(0, 0.5 if slow else 0.01)
        arrival = self._last_arrival[link] = max(self.now + delay, self._last_arrival.get(link, 0))
        heapq.heappush(self._agenda, (arrival, next(self._order), action, arguments))

    def advance(self):
        self.now, _, action, arguments = heapq.heappop(self._agenda)
        action(*arguments)
