"""The private names of torch that tensor/ adds to the front end's. Check each at an upgrade."""

from operator import attrgetter

accumulation_hooks_of = attrgetter("_post_accumulate_grad_hooks")
