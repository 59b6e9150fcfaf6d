CREATE FUNCTION public.releasetools_mutex_refuse_frozen() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    AS $$
    DECLARE f record;
    BEGIN
      FOR f IN SELECT * FROM releasetools_mutex_freezes
          WHERE ends_at > clock_timestamp() AT TIME ZONE 'UTC' AND NEW.id LIKE matches
            AND coalesce(NEW.owner, '') <> ALL(allow || ARRAY['mutex:readers', 'mutex:stopping']) LOOP
        RAISE '% is frozen by % (%)%', quote_literal(NEW.id), f.frozen_by, f.reason,
          coalesce(', until ' || nullif(f.ends_at, '9999-12-31') || ' UTC', '')
          USING ERRCODE = 'MX001';
      END LOOP;
      RETURN NEW;
    END $$;
CREATE TABLE public.releasetools_mutex (
    id character varying(255) NOT NULL,
    reason text,
    owner text,
    created_at timestamp without time zone DEFAULT (now() AT TIME ZONE 'UTC'::text) NOT NULL,
    expires_at timestamp without time zone
);
CREATE TABLE public.releasetools_mutex_freezes (
    key text NOT NULL,
    pattern text NOT NULL,
    matches text NOT NULL,
    reason text NOT NULL,
    frozen_by text NOT NULL,
    allow text[] NOT NULL,
    created_at timestamp without time zone NOT NULL,
    ends_at timestamp without time zone NOT NULL,
    thawed_by text
);
CREATE TABLE public.releasetools_mutex_history (
    id text NOT NULL,
    created_at timestamp without time zone NOT NULL,
    ends_at timestamp without time zone NOT NULL,
    ending text,
    token bigint NOT NULL,
    attempt text NOT NULL,
    owner text,
    reason text NOT NULL,
    host text,
    url text,
    waited_ms bigint NOT NULL,
    renewing boolean NOT NULL,
    details jsonb
);
CREATE TABLE public.releasetools_mutex_queue (
    attempt text NOT NULL,
    arrival bigint NOT NULL,
    ids text[] NOT NULL,
    need integer NOT NULL,
    owner text,
    reason text NOT NULL,
    host text,
    url text,
    channel text NOT NULL,
    since timestamp without time zone NOT NULL,
    lapses_at timestamp without time zone NOT NULL,
    details jsonb
);
ALTER TABLE public.releasetools_mutex_queue ALTER COLUMN arrival ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.releasetools_mutex_queue_arrival_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE SEQUENCE public.releasetools_mutex_tokens
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
CREATE TABLE public.releasetools_mutex_waits (
    ids text[] NOT NULL,
    since timestamp without time zone NOT NULL,
    ends_at timestamp without time zone NOT NULL,
    owner text,
    url text
);
INSERT INTO public.releasetools_mutex VALUES ('staging', 'why ☃', 'al', '2026-12-26 08:45:23.623', '9999-12-31 00:00:00');
INSERT INTO public.releasetools_mutex VALUES ('schema', 'shared', 'mutex:readers', '2026-12-26 08:45:24.304', '9999-12-31 00:00:00');
INSERT INTO public.releasetools_mutex VALUES ('hung', 'broken by oncall: no output', 'mutex:stopping', '2026-12-26 08:45:26.15', '2126-12-02 08:45:25.685');
INSERT INTO public.releasetools_mutex VALUES ('entered', '', 'al', '2026-12-26 08:45:26.665', '9999-12-31 00:00:00');
INSERT INTO public.releasetools_mutex_freezes VALUES ('4616243d5fe8a4a954760be0b2ee9e6f', 'dev/*', 'dev/%', 'a drill', 'oncall', '{}', '2026-12-26 08:45:30.14', '2026-12-26 08:45:31.053', 'oncall');
INSERT INTO public.releasetools_mutex_freezes VALUES ('61ef2939200f859c43540f375bc8ebcd', 'prod/*', 'prod/%', 'the sale', 'oncall', '{hotfix}', '2026-12-26 08:45:31.985', '9999-12-31 00:00:00', NULL);
INSERT INTO public.releasetools_mutex_history VALUES ('done', '2026-12-26 08:45:22.056', '2026-12-26 08:45:22.873', 'unlocked', 1, 'e8c659416c64642f3e894a89a3c91348', 'bo', '', 'build-7', NULL, 0, false, '{"work": {}, "cover": 1798274722853, "caller": ["ci", 32357, null], "ending": ["broken", "oncall", "forgotten", {}]}');
INSERT INTO public.releasetools_mutex_history VALUES ('staging', '2026-12-26 08:45:23.623', '9999-12-31 00:00:00', NULL, 2, '76b44c02b19f1a91292f64207b37f647', 'al', 'why ☃', 'build-7', 'https://ci.example/1', 0, false, '{"work": {}, "caller": ["ci", 32652, null]}');
INSERT INTO public.releasetools_mutex_history VALUES ('schema', '2026-12-26 08:45:24.304', '9999-12-31 00:00:00', NULL, 3, '87f135548e489b4a873853543704467a', 'al', '', 'build-7', NULL, 0, false, '{"work": {}, "cover": 1798274724304, "caller": ["ci", 382, null], "shared": true}');
INSERT INTO public.releasetools_mutex_history VALUES ('schema', '2026-12-26 08:45:25.012', '9999-12-31 00:00:00', NULL, 4, 'c26145aa279c42eee092c5ba4599b0ab', 'bo', '', 'build-7', NULL, 0, false, '{"work": {}, "cover": 1798274724304, "caller": ["ci", 505, null], "shared": true}');
INSERT INTO public.releasetools_mutex_history VALUES ('hung', '2026-12-26 08:45:25.685', '2126-12-02 08:45:25.685', NULL, 5, '3d49aeb4cfb7649ba3a67644fd342a8f', 'cy', '', 'build-7', NULL, 0, true, '{"work": {"3d49aeb4cfb7649ba3a67644fd342a8f": ["3d49aeb4cfb7649ba3a67644fd342a8f", true, 20]}, "cover": 1798274726150, "caller": ["ci", 621, "sh"], "ending": ["broken", "oncall", "no output", {}]}');
INSERT INTO public.releasetools_mutex_history VALUES ('entered', '2026-12-26 08:45:26.665', '9999-12-31 00:00:00', NULL, 6, 'entered', 'al', '', 'build-7', NULL, 0, false, '{"work": {}, "caller": ["ci", 908, null]}');
INSERT INTO public.releasetools_mutex_queue OVERRIDING SYSTEM VALUE VALUES ('8d67d8c48f85ec690b10751c39ec998c', -1407374883553273, '{schema}', 1, 'urgent', '', 'build-7', NULL, 'mutex_bd1040abfeda0274', '2026-12-26 08:45:29.265', '2026-12-26 08:45:43.3', '{"rank": 7, "caller": ["ci", 1436, "sh"], "priority": 5}');
INSERT INTO public.releasetools_mutex_waits VALUES ('{schema}', '2026-12-26 08:45:27.733', '2026-12-26 08:45:28.42', 'impatient', NULL);
SELECT pg_catalog.setval('public.releasetools_mutex_queue_arrival_seq', 5, true);
SELECT pg_catalog.setval('public.releasetools_mutex_tokens', 8, true);
ALTER TABLE ONLY public.releasetools_mutex_freezes
    ADD CONSTRAINT releasetools_mutex_freezes_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.releasetools_mutex_history
    ADD CONSTRAINT releasetools_mutex_history_pkey PRIMARY KEY (id, created_at);
ALTER TABLE ONLY public.releasetools_mutex
    ADD CONSTRAINT releasetools_mutex_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.releasetools_mutex_queue
    ADD CONSTRAINT releasetools_mutex_queue_pkey PRIMARY KEY (attempt);
CREATE INDEX releasetools_mutex_history_created_at_idx ON public.releasetools_mutex_history USING btree (created_at);
CREATE INDEX releasetools_mutex_history_ends_at_idx ON public.releasetools_mutex_history USING btree (ends_at);
CREATE INDEX releasetools_mutex_history_id_idx ON public.releasetools_mutex_history USING btree (id) WHERE ((ending IS NULL) AND (details ? 'cover'::text));
CREATE INDEX releasetools_mutex_queue_arrival_idx ON public.releasetools_mutex_queue USING btree (arrival);
CREATE INDEX releasetools_mutex_waits_ends_at_idx ON public.releasetools_mutex_waits USING btree (ends_at);
CREATE TRIGGER refuse_frozen BEFORE INSERT OR UPDATE OF created_at ON public.releasetools_mutex FOR EACH ROW EXECUTE FUNCTION public.releasetools_mutex_refuse_frozen();
