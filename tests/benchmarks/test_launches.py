from launches import Counts, collective_bytes, count_step

THUNKS = """\
001: kCopy [source | next=002 (1)] kCopy
002: kWhile [prev=001 (1) | sink]
condition:
    003: kCustomKernel [source | sink] compare
  body:
    000: kCommandBuffer [source | next=008 (1)]
        004: kConditional [source | sink]
          branch_0:
            005: kCustomKernel [source | next=006 (1)] first
            006: kCustomKernel [prev=005 (1) | sink] second
          branch_1:
            007: kCustomKernel [source | sink] other
    008: kWhile [prev=000 (1) | next=011 (1)]
condition:
        009: kCustomKernel [source | sink] compare
      body:
        010: kCustomKernel [source | sink] turn
    011: kConditional [prev=008 (1) | sink]
      branch_0:
        012: kCopy [source | sink] kCopy
"""


def test_launches_and_waits_on_paper(tmp_path):
    (tmp_path / "step.thunk_sequence.txt").write_text("001: kCopy")
    (tmp_path / "step.thunk_sequence_after_thunk_passes.txt").write_text(THUNKS)
    (tmp_path / "step.thunk_metadata.txt").write_text('profile_annotation: "while.3"\n    thunk_id: 8')
    known = '%while.3 = (s32[]) while(%tuple), backend_config={"known_trip_count":{"n":"7"}}'
    assert count_step(tmp_path, known, is_loop=True) == Counts(launches=1 + 2 + 7 + 1, host_waits=2)
    assert count_step(tmp_path, "", is_loop=False) == Counts(launches=1 + 1 + 2 + 2 + 1, host_waits=3)


PROGRAM = """
  %a = f32[616,200]{1,0} all-reduce(%fusion.4), channel_id=3
  %b = (pred[1024]{0}, /*index=1*/bf16[3,5]{1,0}, f32[]) all-gather-start(%c, %d, %e)
  %f = f32[616,200]{1,0} fusion(%all-reduce.65), kind=kLoop
  %g = f32[7]{0} all-gather-done(%b)
"""


def test_each_collective_counts_once_with_all_its_arrays():
    assert collective_bytes(PROGRAM) == [4 * 616 * 200, 1024 + 2 * 15 + 4]
