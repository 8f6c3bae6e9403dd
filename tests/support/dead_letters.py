"""A rig's dead letters. Those that a command has read go back to the queue a moment after it has ended."""

from tests.support.commands import command
from tests.support.waiting import until


async def wait_for_dead_letters(rig, count):
    channel = await rig.channel.get_underlay_channel()

    async def counted():
        return (await channel.queue_declare(rig.names.dead, passive=True)).message_count == count

    await until(counted, f"{count} dead letters")


async def on_dead_letters(rig, count, *words):
    """Run `hpc-broker dead-letters` once the queue holds so many."""
    await wait_for_dead_letters(rig, count)
    return await command(rig.config_file, "dead-letters", *words)
