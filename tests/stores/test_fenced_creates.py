"""A child is created only by its parent's owner."""

from tests.stores.operations import EPOCH, commit, create, own


async def test_a_create_is_refused_alone_unless_its_watcher_has_the_epoch_that_it_names(store):
    await own(store, "parent")
    stale = create("stale", watcher="parent", watchers_epoch=EPOCH - 1)
    orphan = create("orphan", watcher="gone", watchers_epoch=EPOCH)
    rightful = create("rightful", watcher="parent", watchers_epoch=EPOCH)
    assert await commit(store, stale, orphan, rightful) == [False, False, True]
    assert await store.get(["stale", "orphan"]) == []
