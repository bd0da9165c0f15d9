"""Coin flips from a Mersenne Twister (Matsumoto and Nishimura 1998), a whole block at a time."""

from __future__ import annotations

from typing import Any

from numba.extending import register_jitable

from ogive.targets.cpu.native.machine import octets, words

LENGTH, LAG = 624, 397


@register_jitable
def _mixed(own: int, after: int, far: int) -> int:
    joined = (own & 0x80000000) | (after & 0x7FFFFFFF)
    return far ^ (joined >> 1) ^ (-(joined & 1) & 0x9908B0DF)


@register_jitable
def _twist(state: Any) -> None:
    for i in range(LENGTH - LAG):
        state[i] = _mixed(state[i], state[i + 1], state[i + LAG])
    for i in range(LENGTH - LAG, LENGTH - 1):
        state[i] = _mixed(state[i], state[i + 1], state[i + LAG - LENGTH])
    state[LENGTH - 1] = _mixed(state[LENGTH - 1], state[0], state[LAG - 1])


@register_jitable
def _tempered(word: int) -> int:
    word ^= word >> 11
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    return word ^ (word >> 18)


@register_jitable
def _fraction(high: int, low: int) -> int:
    return ((_tempered(high) & 0x1FFFFF) << 32) | _tempered(low)


def flips(address: int, used: int, output: int, count: int, limit: int) -> int:
    """Write `count` bytes, each saying whether 53 bits of the next two numbers are below `limit`.

    The state has a word for each number, of which `used` are spent. Returns how many are then.
    """
    state, end = words(address), output + count
    while output < end:
        if used == LENGTH:
            _twist(state)
            used = 0
        results, pairs = octets(output), min((LENGTH - used) // 2, end - output)
        if pairs:
            fresh = words(address + 8 * used)
            for i in range(pairs):
                results[i] = _fraction(fresh[2 * i], fresh[2 * i + 1]) < limit
            used, output = used + 2 * pairs, output + pairs
        else:  # the pair lies across two blocks
            last = state[LENGTH - 1]
            _twist(state)
            results[0] = _fraction(last, state[0]) < limit
            used, output = 1, output + 1
    return used
