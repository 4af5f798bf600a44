"""An event's kind in a journal comes from its class's name, so renaming the class would change the stored format."""

from rig.store import events, measurements

KINDS = """
    approximated buffers caught compared connected crashed fed final finished inspected invalidsparse inventory loss
    outofrange overflowed parted phase reduced rejoined replicated resized restored resumed rewritten shuffled started
    stillscaled unchecked unwatched updated updating wrapping
    checkpoint dividedagain held staged unconsolidated measuring
    columnsreordered keysreordered redrawn
    modelparallel packed replicatedinput rescaled exchanged followed sumgradient slicing oldweights uncleared
    pass loaded passended probed vocabulary dropped masked
    untied paddingused aliased uninitialised misscheduled idleclip lookedup saved stalemaster unfrozen
    linked freerows sparsified unattached evaldropout relayed
"""


def test_the_kinds_of_events():
    classes = [each for module in (events, measurements) for each in vars(module).values() if isinstance(each, type)]
    tags = {each.__struct_config__.tag for each in classes if events.Event in each.__bases__}
    assert tags == set(KINDS.split())
