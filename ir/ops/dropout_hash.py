"""Which weights attention drops, where each query has a 64-bit seed. In 32-bit integers:

    stirred(x) = (x ^ x >> SHIFT) * STIR
    draw = stirred((stirred(key's position * SPREAD) ^ seed's low half) * (its high half | 1))

A weight is dropped if its draw is in the lowest part of the range, whatever the sharding.
"""

SHIFT, SPREAD, STIR = 15, 0x61C88647, 0x2C1B3C6D
