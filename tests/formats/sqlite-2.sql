BEGIN TRANSACTION;
CREATE TABLE covered (id TEXT, created INTEGER, lock TEXT NOT NULL,
      PRIMARY KEY (id, created)) WITHOUT ROWID;
INSERT INTO "covered" VALUES('hung',1798274713868,'["hung","cy","",1798274713868,4951874713868,5,"build-7",null,"596282e9d26572eda593857e8910092a",true,{"caller":["ci",31904,"sh"],"work":{"596282e9d26572eda593857e8910092a":["596282e9d26572eda593857e8910092a",true,20]},"ending":["broken","oncall","no output",{}],"cover":1798274714036}]');
INSERT INTO "covered" VALUES('schema',1798274713563,'["schema","al","",1798274713563,253402214400000,3,"build-7",null,"2f6875351aef4c6be2ec0f56084ab475",false,{"shared":true,"caller":["ci",31893,null],"work":{},"cover":1798274713563}]');
INSERT INTO "covered" VALUES('schema',1798274713700,'["schema","bo","",1798274713700,253402214400000,4,"build-7",null,"8cde063183e69f5165347ccd7a94f321",false,{"shared":true,"caller":["ci",31900,null],"work":{},"cover":1798274713563}]');
CREATE TABLE details (id TEXT, created INTEGER, shared INTEGER NOT NULL, details TEXT NOT NULL,
      PRIMARY KEY (id, created)) WITHOUT ROWID;
INSERT INTO "details" VALUES('done',1798274712979,0,'{"caller":["ci",31868,null],"work":{},"ending":["broken","oncall","forgotten",{}],"cover":1798274713162}');
INSERT INTO "details" VALUES('entered',1798274714256,0,'{"caller":["ci",31913,null],"work":{}}');
INSERT INTO "details" VALUES('hung',1798274713868,0,'{"caller":["ci",31904,"sh"],"work":{"596282e9d26572eda593857e8910092a":["596282e9d26572eda593857e8910092a",true,20]},"ending":["broken","oncall","no output",{}],"cover":1798274714036}');
INSERT INTO "details" VALUES('schema',1798274713563,1,'{"shared":true,"caller":["ci",31893,null],"work":{},"cover":1798274713563}');
INSERT INTO "details" VALUES('schema',1798274713700,1,'{"shared":true,"caller":["ci",31900,null],"work":{},"cover":1798274713563}');
INSERT INTO "details" VALUES('staging',1798274713359,0,'{"caller":["ci",31881,null],"work":{}}');
CREATE TABLE freezes (key TEXT PRIMARY KEY, pattern TEXT NOT NULL, reason TEXT NOT NULL,
      frozen_by TEXT NOT NULL, allow TEXT NOT NULL, created INTEGER NOT NULL,
      ends INTEGER NOT NULL, thawed_by TEXT);
INSERT INTO "freezes" VALUES('c03539ed2a49eb6e56e523c3e6624338','dev/*','a drill','oncall','[]',1798274716512,1798274717055,'oncall');
INSERT INTO "freezes" VALUES('49d7deb54f6217f0a96db9fc3dc9bc00','prod/*','the sale','oncall','["hotfix"]',1798274717549,253402214400000,NULL);
CREATE TABLE history (
      id TEXT NOT NULL, token INTEGER NOT NULL, owner TEXT, reason TEXT NOT NULL, host TEXT,
      url TEXT, created INTEGER NOT NULL, waited INTEGER NOT NULL, ends INTEGER NOT NULL,
      ending TEXT, PRIMARY KEY (id, created));
INSERT INTO "history" VALUES('done',1,'bo','','build-7',NULL,1798274712979,0,1798274713190,'unlocked');
INSERT INTO "history" VALUES('staging',2,'al','why ☃','build-7','https://ci.example/1',1798274713359,0,253402214400000,NULL);
INSERT INTO "history" VALUES('schema',3,'al','','build-7',NULL,1798274713563,0,253402214400000,NULL);
INSERT INTO "history" VALUES('schema',4,'bo','','build-7',NULL,1798274713700,0,253402214400000,NULL);
INSERT INTO "history" VALUES('hung',5,'cy','','build-7',NULL,1798274713868,0,4951874713868,NULL);
INSERT INTO "history" VALUES('entered',6,'al','','build-7',NULL,1798274714256,0,253402214400000,NULL);
CREATE TABLE locks (
      id TEXT PRIMARY KEY, owner TEXT, reason TEXT NOT NULL, created INTEGER NOT NULL,
      expires INTEGER NOT NULL, token INTEGER NOT NULL, host TEXT, url TEXT, attempt TEXT NOT NULL,
      renewing INTEGER NOT NULL);
INSERT INTO "locks" VALUES('staging','al','why ☃',1798274713359,253402214400000,2,'build-7','https://ci.example/1','44b7dc800144ccb5cf482ea2b008a7a4',0);
INSERT INTO "locks" VALUES('schema','mutex:readers','shared',1798274713563,253402214400000,4,NULL,NULL,'cover',0);
INSERT INTO "locks" VALUES('hung','mutex:stopping','broken by oncall: no output',1798274714036,4951874713868,5,NULL,NULL,'cover',1);
INSERT INTO "locks" VALUES('entered','al','',1798274714256,253402214400000,6,'build-7',NULL,'entered',0);
CREATE TABLE queue (
      arrival INTEGER PRIMARY KEY, attempt TEXT NOT NULL UNIQUE, ids TEXT NOT NULL,
      need INTEGER NOT NULL, lapses INTEGER NOT NULL, since INTEGER NOT NULL, owner TEXT,
      reason TEXT NOT NULL, host TEXT, url TEXT, channel TEXT NOT NULL, woken INTEGER NOT NULL);
INSERT INTO "queue" VALUES(-1407374883553279,'bad8672f4dac0b2c35aca28f1d867ed8','["schema"]',1,1798274730055,1798274716055,'urgent','','build-7',NULL,'mutex_398af7409011df06',0);
INSERT INTO "queue" VALUES(0,'','[]',0,253402214400000,0,NULL,'',NULL,NULL,'',0);
INSERT INTO "queue" VALUES(1,'596282e9d26572eda593857e8910092a','[]',0,1798274728036,1798274714036,NULL,'',NULL,NULL,'mutex_everyone',1);
CREATE TABLE queue_details (attempt TEXT PRIMARY KEY, shared INTEGER NOT NULL,
      ranked INTEGER NOT NULL, details TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO "queue_details" VALUES('596282e9d26572eda593857e8910092a',0,0,'{}');
INSERT INTO "queue_details" VALUES('bad8672f4dac0b2c35aca28f1d867ed8',0,1,'{"priority":5,"rank":7,"caller":["ci",31955,"sh"]}');
CREATE TABLE tokens (latest INTEGER NOT NULL);
INSERT INTO "tokens" VALUES(6);
CREATE TABLE waits (ids TEXT NOT NULL, since INTEGER NOT NULL, ends INTEGER NOT NULL,
      owner TEXT, url TEXT);
INSERT INTO "waits" VALUES('["schema"]',1798274714740,1798274715816,'impatient',NULL);
CREATE INDEX history_by_created ON history (created);
CREATE INDEX history_by_ends ON history (ends);
CREATE TRIGGER frozen_0 BEFORE INSERT ON history
                WHEN NEW.created < 253402214400000 AND NEW.id GLOB 'prod/*'
                  AND coalesce(NEW.owner, '') NOT IN ('hotfix')
                BEGIN SELECT RAISE(ABORT, '''prod/*'' is frozen by oncall (the sale)'); END;
COMMIT;
PRAGMA user_version = 1;
