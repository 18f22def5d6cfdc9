from simulated_gaudi.card import card


def manual_seed(seed):
    card.generator.manual_seed(seed)


def manual_seed_all(seed):
    manual_seed(seed)


def get_rng_state(device="hpu"):
    card.frozen_if_capturing("reading the random state")
    return card.generator.get_state()


def set_rng_state(new_state, device="hpu"):
    card.frozen_if_capturing("setting the random state")
    card.generator.set_state(new_state)


def get_rng_state_all():
    return [get_rng_state()]


def set_rng_state_all(states):
    (state,) = states
    set_rng_state(state)
